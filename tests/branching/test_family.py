"""Merging, with no scheduler."""

import pytest

from vllm_ascend_mtp.branching.family import ROOT, Ending, Family, Fork, Token
from vllm_ascend_mtp.config.fork_markers import Markers

END, FORK, CHILD = 97, 98, 99
STOP = Ending("stop")


def family(max_children=10):
    return Family(Markers(FORK, CHILD), prompt_length=5, max_children=max_children)


def say(family, number, *ids, ending=None):
    return family.add(number, map(Token, ids), ending)


def ready(family):
    return [token.id for token in family.take_ready()]


def test_the_finished_prefix_is_released_in_order():
    page = family()
    assert say(page, ROOT, 10, 11, FORK, 12, 13, 14, FORK) == [Fork(1, 7), Fork(2, 11)]
    say(page, ROOT, END, ending=STOP)
    assert ready(page) == [10, 11, CHILD]
    say(page, 2, 30, END, ending=STOP)
    say(page, 1, 20)
    assert (ready(page), page.ending) == ([20], None)
    say(page, 1, 21, END, ending=STOP)
    assert (ready(page), page.ending) == ([21, END, 12, 13, 14, CHILD, 30, END, END], STOP)


def test_a_child_token_from_the_root_is_text_and_a_fork_token_from_a_child_is_dropped():
    page = family()
    assert say(page, ROOT, CHILD, 10, FORK, END, ending=STOP) == [Fork(1, 7)]
    assert say(page, 1, 20, FORK, ending=Ending("stop", FORK)) == []
    assert (ready(page), page.ending) == ([CHILD, 10, CHILD, 20, END], STOP)


@pytest.mark.parametrize("reason", ["length", "repetition"])
def test_a_cut_branch_gives_the_reason_though_it_was_not_the_last(reason):
    page = family()
    say(page, ROOT, FORK)
    say(page, 1, 20, ending=Ending(reason))
    say(page, ROOT, 5, ending=Ending("stop", 5))
    assert page.ending == Ending(reason)


def test_a_fork_too_many_ends_the_root_and_lets_the_children_finish():
    page = family(max_children=1)
    assert say(page, ROOT, FORK, 10, FORK, 11, END, ending=STOP) == [Fork(1, 5)]
    assert page.ending is None
    say(page, 1, END, ending=STOP)
    assert (ready(page), page.ending) == ([CHILD, END, 10], Ending("length"))
