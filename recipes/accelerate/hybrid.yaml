# Sharded within each machine and copied between them, so that only gradients cross the slower network.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 4
num_processes: 32
same_network: true
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
parallelism_config:
  parallelism_config_dp_replicate_size: 4
  parallelism_config_dp_shard_size: 8
