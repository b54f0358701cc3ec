"""The audit of a build's sources."""

from unittest.mock import Mock

from stitch.verify.integrity import audit


def test_a_link_is_refused_before_anything_is_read_through_it(tmp_path, monkeypatch):
    (src := tmp_path / "src").mkdir()
    (src / "include").symlink_to(tmp_path)
    monkeypatch.setattr(audit, "edited_headers", Mock(side_effect=AssertionError))
    check = audit.audit_sources(src, Mock())
    assert (check.status, check.reason) == ("fail", "src/include is a link")
