"""The fingerprint by which nodes find out that they run different code."""

from zeroloop.run import identity


def test_the_package_fingerprint_covers_a_file_two_folders_deep(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "PACKAGE", tmp_path)
    source = tmp_path / "fast" / "kernels" / "attention.py"
    source.parent.mkdir(parents=True)
    source.write_text("BLOCK = 64\n")
    before = identity.package_fingerprint()
    assert identity.package_fingerprint() == before

    source.write_text("BLOCK = 32\n")
    assert identity.package_fingerprint() != before
