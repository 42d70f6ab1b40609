"""Lead a chat model through a conversation: the template's own tokens are supplied, and the model writes the rest."""

from collections.abc import Callable

from uptrain.data.chats import ChatForm

_LONGEST_REQUEST = 40


class Conversation:
    def __init__(self, form: ChatForm, request: Callable[[], str], model_finishes_requests: bool = False) -> None:
        """`request` gives each of the user's turns, or only its first words."""
        self._form, self._request, self._model_finishes = form, request, model_finishes_requests
        self._room_in_request = 0
        self.opening = form.opened(self._users_turn(form.opening))
        self.is_assistants = [False] * len(self.opening)
        """For each token so far."""

    def following(self, token: int) -> list[int]:
        """What comes next, when the model has drawn this token."""
        form, ends_turn = self._form, token in self._form.ends_of_turn
        if not self._room_in_request:
            ids = self._users_turn(form.from_end_of_turn) if ends_turn else [token]
            self.is_assistants += [True] + [False] * (len(ids) - 1)
            return ids
        self._room_in_request -= 1
        ids = [] if ends_turn else [token]
        # Many models were never taught to end the user's turn, so one sentence is all that they are trusted with.
        if ends_turn or not self._room_in_request or str(form.tokenizer.decode(ids)).endswith(tuple(".?!\n")):
            self._room_in_request = 0
            ids += form.ids(form.to_assistant)
        self.is_assistants += [False] * len(ids)
        return ids

    def _users_turn(self, before: str) -> list[int]:
        self._room_in_request = _LONGEST_REQUEST * self._model_finishes
        return self._form.ids(before + self._request() + ("" if self._model_finishes else self._form.to_assistant))
