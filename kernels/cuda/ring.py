"""A ring of slots in shared memory, through which some of a block's warps feed those that multiply.

Both sides count the loads, and load n goes to slot n % slots. Each slot has two barriers: full, then empty.
"""

from types import ModuleType

from .ptx import arrive, device, divide, init_barrier, lane_index, namespace, shared_start, sync_warp

BARRIER_BYTES = 16


def make_ring(
    isa: ModuleType, start: int, barriers: int, slots: int, size: int, writers: int, reading_warps: int, blocks: int = 1
) -> ModuleType:
    """The ring's functions. `start` and `barriers` are offsets in shared memory; `writers` counts threads.

    With a cluster of several `blocks`, a slot is empty only once it has been read in all of them.
    """

    @device
    def locate(load: int) -> tuple[int, int, int]:
        lap, slot = divide(load, slots)
        return shared_start() + start + slot * size, shared_start() + barriers + slot * BARRIER_BYTES, lap & 1

    @device
    def initialise() -> None:
        for slot in range(slots):
            full = locate(slot)[1]
            init_barrier(full, writers)
            init_barrier(full + 8, reading_warps * blocks)

    @device
    def claim(load: int) -> tuple[int, int]:
        """Wait until the slot is empty. Returns it, and the barrier that its tiles must signal."""
        slot, full, parity = locate(load)
        isa.wait(full + 8, parity ^ 1)
        return slot, full

    @device
    def receive(load: int) -> int:
        slot, full, parity = locate(load)
        isa.wait(full, parity)
        return slot

    @device
    def release(load: int) -> None:
        empty = locate(load)[1] + 8
        sync_warp()
        if lane_index() < blocks:
            if blocks == 1:
                arrive(empty)
            else:
                isa.arrive_in_block(empty, lane_index())

    return namespace(locate=locate, initialise=initialise, claim=claim, receive=receive, release=release)
