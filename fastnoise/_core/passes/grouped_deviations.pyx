"""The moments of groups of rows that are given by their codes."""

from ..random.grouping import group_rows
from .deviations import Deviations


def spreads_of_groups(model, w, anchor, codes, groups):
    """`Deviations.mean_and_variance` for the rows with each code."""
    members, bounds = group_rows(codes, groups)
    return list(Deviations(model, w, anchor, members).by_group(bounds))
