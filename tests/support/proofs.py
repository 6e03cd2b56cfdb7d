"""Helpers to fetch receipts and evidence packs, verify them offline, and erase submissions."""

import io
import zipfile

from django.core.management import call_command


def read_response_content(response):
    assert response.status_code == 200, response.content
    return response.getvalue()


def fetch_log_key(client):
    return client.get("log/key").text.strip()


def extract_zip_files(pack):
    with zipfile.ZipFile(io.BytesIO(pack)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def build_zip(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def run_check_command(command, content, key, directory):
    """Write `content` to a file in `directory`, verify it with `command` and the verifier `key`, and return stdout."""
    path = directory / "checked"
    path.write_bytes(content)
    call_command(command, path, key=key, stdout=(output := io.StringIO()))
    return output.getvalue()


def erase_submission(actors, id, first_reason="A test."):
    """Request the erasure as the admin, confirm it as the auditor, and return the outline."""
    path = f"submissions/{id}/erase"
    assert actors.admin.post(path, {"reason": first_reason}).status_code == 202
    response = actors.auditor.post(path, {"reason": "It held a password."})
    assert response.status_code == 200, response.body
    return response.body
