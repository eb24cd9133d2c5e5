"""Packed stores: a checkpoint's bytes rearranged into verified, versioned and optionally encrypted records.

A store is a directory. `RECORDS_FILE` has one record for each expert, and further records for all other bytes of the
original files. The manifest maps ranges of the original files to records. The version table gives the file offset of
each record's current version, and replacing it commits an update.
"""

from overspill.packed_store.loader import open_model

__all__ = ["open_model"]
