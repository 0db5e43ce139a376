"""Which ranks share a tensor, pipeline or data group: `rank = (dp * PP + pp) * TP + tp`."""


def teams_of(rank: int, tp: int, pp: int, dp: int) -> dict[str, tuple[int, ...]]:
    def along(stride: int, size: int) -> tuple[int, ...]:
        first = rank - (rank // stride % size) * stride
        return tuple(range(first, first + size * stride, stride))

    return {"tp": along(1, tp), "pp": along(tp, pp), "dp": along(tp * pp, dp)}


def stage_of(rank: int, tp: int, pp: int) -> int:
    return rank // tp % pp
