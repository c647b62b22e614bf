"""Parquet files, through DuckDB."""

import argparse
from pathlib import Path

from .dataset import Dataset, Header
from .tables import Cells, database, table_dataset


def read(path: Path, options: argparse.Namespace) -> Dataset:
    with database() as (connection, alias):
        alias.symlink_to(path.resolve())
        relation = connection.read_parquet(str(alias), hive_partitioning=False)
        return table_dataset(Cells(relation, Header(relation.columns), lambda row: f"row {row + 1}"), options)
