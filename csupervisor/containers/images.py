"""Having a step's image on the node, for a user who may have it.

The runtime gives an image that it has to anyone. So once one has been pulled with a login, each other user must
pull it too, which shows that the registry lets them.
"""

from typing import Any

from ..rules.errors import Problem
from ..store.state import State
from .cri import CriError, Runtime
from .spec import Image

PRIVATE_IMAGES = "private-images"  # an empty file, DIGEST.UID, for each
ALWAYS, IF_NOT_PRESENT, NEVER = POLICIES = ("Always", "IfNotPresent", "Never")


def pull_policy(image: Image) -> str:
    if image.pull_policy and image.pull_policy not in POLICIES:
        raise Problem(f"the pull policy '{image.pull_policy}' is not one of {', '.join(POLICIES)}")
    tag = image.name.rpartition("/")[2].partition(":")[2]
    return image.pull_policy or (ALWAYS if tag in ("", "latest") or "@" in image.name else IF_NOT_PRESENT)


async def obtain(runtime: Runtime, image: Image, pod_config: Any, state: State, uid: int) -> str:
    """Returns the image's id."""
    if not image.name:
        raise Problem("the step names no image")
    policy, name = pull_policy(image), {"id": image.name}
    present: str = (await runtime.call("ImageStatus", image=name)).image.id
    if present and policy != ALWAYS and (not (users := _users_of(present, state)) or uid in users):
        return present
    if policy == NEVER:
        raise Problem(
            f"the image {image.name} is not on this node for this user, and the pull policy is {NEVER}"
        )
    # No server's address: containerd would drop the login unless that were a URL, and ccon sends a bare host.
    auth = {"username": image.username, "password": image.password}
    login = auth if image.username or image.password else None
    try:
        pulled = await runtime.call("PullImage", image=name, auth=login, sandbox_config=pod_config)
    except CriError as error:  # a registry's answer may repeat what it was sent
        raise Problem(str(error).replace(image.password, "***") if image.password else str(error)) from None
    if login or _users_of(pulled.id, state):
        state.child(PRIVATE_IMAGES).touch(f"{_digest(pulled.id)}.{uid}")
    return str(pulled.id)


def _digest(image_id: str) -> str:
    return image_id.rpartition(":")[2]


def _users_of(image_id: str, state: State) -> set[int]:
    """Returns those who have pulled it, if anyone has done so with a login."""
    notes = (name.partition(".") for name in state.child(PRIVATE_IMAGES).names())
    return {int(uid) for digest, _, uid in notes if digest == _digest(image_id) and uid.isdecimal()}
