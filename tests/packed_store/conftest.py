import pytest

import overspill


@pytest.fixture
def key_file(tmp_path):
    overspill.keygen(tmp_path / "key")
    return tmp_path / "key"


@pytest.fixture(params=["unencrypted", "encrypted"])
def store_options(request, key_file):
    """The keyword arguments that pack or open `store`."""
    return {"key_file": key_file if request.param == "encrypted" else None}


@pytest.fixture
def store(moe_directory, tmp_path, store_options):
    """The directory of a packed tiny Granite model, which has 3 layers of 12 experts."""
    overspill.pack(moe_directory, tmp_path / "store", **store_options)
    return tmp_path / "store"


@pytest.fixture
def encrypted_store(moe_directory, tmp_path, key_file):
    overspill.pack(moe_directory, tmp_path / "store", key_file=key_file)
    return tmp_path / "store"
