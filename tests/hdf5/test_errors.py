"""The translation of h5py's exceptions."""

import h5py
import pytest

from vecheck.hdf5.errors import translate_h5py_errors


def test_translate_h5py_errors_raises_interrupt_of_link_callback(tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_group("group")
        with pytest.raises(KeyboardInterrupt), translate_h5py_errors("/"):
            file.id.links.visit(interrupt, info=True)
