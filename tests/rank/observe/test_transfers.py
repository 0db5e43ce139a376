import weakref
from types import SimpleNamespace

from coordinator.rank.observe.transfers import TransferCounter


class Handle:
    def is_completed(self):
        return False


def test_a_handle_may_be_freed_while_the_unfinished_ones_are_listed(monkeypatch):
    def list_and_then_free(handles):
        references = keyrefs(handles)
        del held[1]
        return references

    counter, held = TransferCounter(0, lambda group: (0, 1, 2)), {1: Handle(), 2: Handle()}
    for peer in held:
        counter._note(SimpleNamespace(group_name="world"), peer, 0, 1, held[peer])
    keyrefs = weakref.WeakKeyDictionary.keyrefs
    monkeypatch.setattr(weakref.WeakKeyDictionary, "keyrefs", list_and_then_free)
    assert counter.unfinished() == {2}
