# One machine, with a whole copy of both models on each GPU. The fastest choice for a model that fits.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
