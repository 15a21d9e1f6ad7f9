"""The desk's answers that no MPI library draws on purpose."""

import asyncio

from csupervisor.mpi.connection import MAX_DATA
from csupervisor.mpi.desk import Answer, Desk, Verb, request


def ask(desk, *arguments, **options):
    """Returns the list that the answer goes to."""
    answers = []
    desk.serve(request(*arguments, **options), lambda *answer: answers.append(answer))
    return answers


def test_a_name_for_one_reader_goes_to_the_first_that_waited():
    desk = Desk()
    first, second = ask(desk, Verb.WAIT_FOR, b"k"), ask(desk, Verb.WAIT_FOR, b"k")
    ask(desk, Verb.PUBLISH, b"k", b"one", number=1)
    assert (first, second) == ([(Answer.DONE, b"one")], [])
    ask(desk, Verb.PUBLISH, b"k", b"two")
    assert (second, ask(desk, Verb.PUBLISH, b"k")) == ([(Answer.DONE, b"two")], [(Answer.DUPLICATE, b"")])


def test_a_wait_ends_at_its_limit():
    async def wait():
        answer = asyncio.get_running_loop().create_future()
        Desk().serve(request(Verb.WAIT_FOR, b"k", number=1), lambda status, _: answer.set_result(status))
        return await answer

    assert asyncio.run(wait()) == Answer.TIMED_OUT


def test_a_full_desk_refuses_until_room_is_made():
    desk, half = Desk(), bytes(MAX_DATA // 2)
    ask(desk, Verb.PUBLISH, b"a", half)
    assert ask(desk, Verb.PUBLISH, b"b", half) == ask(desk, Verb.MEET, b"b", half) == [(Answer.FULL, b"")]
    ask(desk, Verb.UNPUBLISH, b"a")
    assert ask(desk, Verb.PUBLISH, b"b", half) == [(Answer.DONE, b"")]


def test_nonsense_is_answered():
    answers = []
    for data in (b"", request(99, b"k")):
        Desk().serve(data, lambda status, _: answers.append(status))
    assert answers == [Answer.MALFORMED] * 2
