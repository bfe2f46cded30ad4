"""Replicas that check at their own pace never present a certificate that is not trusted."""

from hypothesis import given
from hypothesis import strategies as st

from rayconcile.webhook.rotation import Identity, Rotation

OVERLAP = 600


class Cluster:
    def __init__(self):
        self.now, self.bundle = 0, []
        self.replicas = [self.start() for _ in range(3)]

    def start(self):
        return Rotation(OVERLAP, lambda: self.now)

    def check(self, index, authority):
        replica, offered = self.replicas[index], Identity((b"%d" % authority,), b"", b"")
        self.bundle = replica.bundle(self.bundle, offered)
        replica.advance(offered)


STEPS = [(verb, index) for verb in ("check", "check", "mount") for index in range(3)]


@given(
    st.lists(st.sampled_from([*STEPS, ("replace", 0), ("restart", 0), ("wait", 0)]), max_size=80)
)
def test_every_serving_ca_is_in_the_bundle_and_the_old_ones_go(steps):
    """Each replica has its own folder, which a new CA reaches in less time than the overlap."""
    cluster, newest, mounted, witnessed = Cluster(), 0, [0, 0, 0], set()

    def check(index):
        cluster.check(index, mounted[index])
        if index:
            witnessed.add(b"%d" % mounted[index])
        for replica in cluster.replicas:
            assert not replica.serving or replica.serving.authorities[0] in cluster.bundle

    for verb, index in (*steps, *[("wait", 0)] * 3):
        if verb == "replace":
            newest += 1
        elif verb == "mount":
            mounted[index] = newest
        elif verb == "restart":
            cluster.replicas[index], mounted[index] = cluster.start(), newest
        elif verb == "wait":
            mounted[:] = [newest] * 3
            for one in (0, 1, 2) * 2:
                check(one)
            cluster.now += OVERLAP + 1
        else:
            check(index)
    # What only a replica that is gone has used stays until it expires.
    assert witnessed.intersection(cluster.bundle) == {b"%d" % newest}


def test_a_retired_ca_that_another_replica_puts_back_is_not_removed_again():
    cluster, bundles = Cluster(), []
    cluster.check(0, 0)
    for _ in range(10):
        for index, authority in ((0, 1), (1, 0)):
            cluster.check(index, authority)
            bundles.append(set(cluster.bundle))
        cluster.now += OVERLAP + 1
    assert [bundle for bundle in bundles if bundle != {b"0", b"1"}] == [{b"1"}]


def test_a_new_ca_is_used_only_after_two_sound_checks_in_a_row():
    rotation, offered = Cluster().start(), Identity((b"ca",), b"", b"")
    assert not rotation.advance(offered)
    rotation.withdraw()
    assert not rotation.advance(offered)
    assert rotation.advance(offered)
    assert rotation.advance(Identity((b"ca",), b"renewed", b""))


def test_a_bundle_that_something_else_keeps_is_left_alone():
    cluster, offered = Cluster(), Identity((), b"", b"")
    assert cluster.replicas[0].advance(offered)
    cluster.now += 2 * OVERLAP
    assert cluster.replicas[0].bundle([b"theirs"], offered, [b"theirs"]) == [b"theirs"]
