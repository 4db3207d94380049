"""A sum under a joint BFV key, switched to a key that only the clients have.

It takes one exchange for the key, and two for each sum. Threshold BFV adds the inputs this way, and
DHSA its seeds.
"""

from torch import Tensor

from falkor_torch.lattice.bfv import Bfv, PublicKey
from falkor_torch.parties import Program
from falkor_torch.schemes.homomorphic.forms import Polynomials
from falkor_torch.schemes.homomorphic.keys import Keys, receive_group_key, relay_group_key
from falkor_torch.schemes.member import Member

JOINT_KEY = "joint key"
SWITCH = "key switch"


class JointKeys(Keys):
    """A client's part of the joint secret, the joint public key, and the target key pair."""

    def __init__(self, me: Member, bfv: Bfv, group_key: bytes) -> None:
        super().__init__(group_key)
        self._bfv, ring = bfv, bfv.ring
        self._secret = ring.ternary(me.secret())
        self._target_secret = ring.ternary(self.shared(me, "target secret"))
        a = ring.uniform(self.shared(me, "target a"), 1)
        b = bfv.key_body(a, self._target_secret, self.shared(me, "target error"))
        self._target = PublicKey(a, ring.transform_(b))

    def join(self, me: Member) -> Program[None]:
        """Make the joint public key."""
        ring = self._bfv.ring
        a, form = ring.uniform(self.shared(me, "joint a"), 1), Polynomials(ring, 1)
        yield me.tell(JOINT_KEY, form.write(self._bfv.key_body(a, self._secret, me.secret())))
        self._joint = PublicKey(a, ring.transform_((yield from form.hear(me, JOINT_KEY))))

    def add(self, me: Member, step: str, plaintext: Tensor) -> Program[Tensor]:
        """Return the sum of all clients' plaintexts modulo `PRIME`, in whole blocks."""
        half, whole = _forms(self._bfv, len(plaintext))
        yield me.tell(step, whole.write(self._bfv.encrypt(self._joint, plaintext)))
        masks = yield from half.hear(me, step)
        yield me.tell(
            SWITCH, whole.write(self._bfv.switch_share(self._secret, masks, self._target))
        )
        del masks  # not held while the others catch up
        return self._bfv.decrypt(self._target_secret, (yield from whole.hear(me, SWITCH)))


def make_keys(me: Member, bfv: Bfv) -> Program[JointKeys]:
    """As a client, set up."""
    keys = JointKeys(me, bfv, (yield from receive_group_key(me)))
    yield from keys.join(me)
    return keys


def serve_keys(me: Member, bfv: Bfv) -> Program[None]:
    """As the server, set up."""
    yield from relay_group_key(me)
    form = Polynomials(bfv.ring, 1)
    yield form.announce(me, JOINT_KEY, (yield from form.gather(me, JOINT_KEY)))


def serve_sum(me: Member, bfv: Bfv, step: str, length: int) -> Program[None]:
    """As the server, match one `JointKeys.add`."""
    half, whole = _forms(bfv, length)
    body, masks = (yield from whole.gather(me, step)).chunk(2)
    yield half.announce(me, step, masks)
    shares = yield from whole.gather(me, SWITCH)
    switched = whole.zeros()
    switched[: half.blocks] = body
    yield whole.announce(me, SWITCH, bfv.ring.subtract_(switched, shares))


def _forms(bfv: Bfv, length: int) -> tuple[Polynomials, Polynomials]:
    blocks = bfv.ring.blocks(length)
    return Polynomials(bfv.ring, blocks), Polynomials(bfv.ring, 2 * blocks)
