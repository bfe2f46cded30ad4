"""When a run may write, and for how long a write that got no answer holds its object."""

import asyncio
import contextlib

import pytest

from rayconcile.errors import ApiError, RunCancelled
from rayconcile.leader.grant import Grant, Term
from rayconcile.reconcile.ticket import DEPOSED, LAPSED, Ticket


@pytest.fixture
def ticket(clock, authority, term, timing):
    authority.accept(Grant(term, timing.grant), clock())
    return Ticket(authority, term, timing)


def fail_a_write(ticket, error):
    permit = ticket.permit()
    with pytest.raises(type(error)), permit.sending():
        raise error
    return permit


def test_a_lapsed_grant_refuses_a_write_and_a_later_one_does_not_revive_the_run(
    clock, ticket, authority, term, timing
):
    clock.advance(timing.grant + 0.01)
    with pytest.raises(RunCancelled, match=LAPSED):
        ticket.permit()
    authority.accept(Grant(term, timing.grant), clock())
    with pytest.raises(RunCancelled):
        ticket.permit()
    assert ticket.refused_writes == 2


def test_a_grant_of_the_next_term_is_no_leave_to_write(clock, ticket, authority):
    authority.accept(Grant(Term(2, "second"), 5), clock())
    with pytest.raises(RunCancelled, match=DEPOSED):
        ticket.permit()


def test_a_write_ends_before_its_giver_stops_waiting_though_their_clocks_drift(ticket, timing):
    on_the_givers_clock = ticket.permit().seconds * 1.01
    assert timing.grant < on_the_givers_clock <= timing.grant + timing.write_margin


@pytest.mark.parametrize(
    "error",
    [
        ApiError(0, "Unreachable", "the connection was reset"),
        ApiError(500, "InternalError", "etcdserver: request timed out"),
        ApiError(503, "ServiceUnavailable", "upstream reset before headers"),
        ApiError(502, "BadGateway", "a proxy lost the server"),
        ApiError(504, "Timeout", "a proxy gave up"),
        asyncio.CancelledError(),
    ],
)
def test_an_unanswered_write_holds_its_object_until_its_timeout_has_passed(clock, ticket, error):
    permit = fail_a_write(ticket, error)
    clock.advance(permit.seconds - 0.01)
    assert ticket.unanswered() > 0
    clock.advance(1)
    assert ticket.unanswered() == 0


@pytest.mark.parametrize(
    "error",
    [
        ApiError(409, "Conflict", "refused"),
        ApiError(0, "NotConnected", "never sent"),
        ApiError(500, "InternalError", 'Internal error occurred: failed calling webhook "a.b.c"'),
        ApiError(500, "", 'admission webhook "a.b.c" denied the request: its handler raised'),
        ApiError(500, "", "failed to create typed patch object (a/b; /v1, Kind=Secret): .c: no"),
    ],
)
def test_a_write_that_cannot_land_holds_nothing(ticket, error):
    fail_a_write(ticket, error)
    assert ticket.unanswered() == 0


def test_an_answer_to_a_later_write_says_nothing_of_an_earlier_one(ticket):
    permit = fail_a_write(ticket, ApiError(0, "Unreachable", "reset"))
    with ticket.permit().sending():
        pass
    assert ticket.unanswered() >= permit.seconds


def test_a_cancelled_run_sees_its_write_out_and_is_interrupted_then(clock, ticket):
    reached = []

    async def run():
        with contextlib.suppress(asyncio.CancelledError):
            with ticket.permit().sending():
                await asyncio.sleep(1)
                reached.append("the answer")
            await asyncio.sleep(1)
            reached.append("the end")

    ticket.task = clock.loop.create_task(run())
    clock.advance()
    ticket.stop("its object changed")
    ticket.interrupt()
    assert ticket.unanswered() > 0
    clock.advance(3)
    assert (reached, ticket.unanswered()) == (["the answer"], 0)


def test_a_stop_is_passed_on_once_with_no_turn_of_the_loop(ticket):
    ticket.on_stop = (reasons := []).append
    ticket.stop("its object changed")
    ticket.stop("the run has ended")
    assert reasons == ["its object changed"]
