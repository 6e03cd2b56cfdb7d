"""Two nodes on one database behind PgBouncer in transaction mode, and one node behind nginx."""

import re
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from portal.utils import exactjson
from tests.factories import make_figure
from tests.support.load import LoadGenerator
from tests.support.processes import PROJECT_ROOT, SHARED_KEY_SETTINGS, Node, find_free_port, wait_until
from tests.support.servers import run_pgbouncer, run_server_process


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, postgres, find_program):
    directory = tmp_path_factory.mktemp("nodes")
    with (
        run_pgbouncer(find_program("pgbouncer"), directory, postgres.create_database()) as url,
        Node(directory / "a", DATABASE_URL=url, **SHARED_KEY_SETTINGS) as first,
        Node(directory / "b", DATABASE_URL=url, **SHARED_KEY_SETTINGS) as second,
    ):
        for node in [first.launch("--workers", 1), second.launch("--workers", 1)]:
            node.wait_until_ready()
        yield first, second


@pytest.fixture(scope="module")
def maintainer_keys(nodes):
    return [nodes[0].run_checked("create_user", name, "--role", "maintainer", "--token") for name in "abc"]


def propose_change(node, token, **entries):
    client = node.make_api_client(token)
    proposal = {"revision": client.get("registry").json()["revision"], "reason": "A test.", **entries}
    return client.post("changes", json=proposal).json()["id"]


def approve_change(node, token, change_id):
    client = node.make_api_client(token)
    rejects = client.get(f"changes/{change_id}/impact").json()["newly_rejected"]
    return client.post(f"changes/{change_id}/approve", json={"version": 1, "rejects": rejects}).status_code


def test_concurrent_startup_migrates_once_and_creates_one_admin(nodes):
    assert nodes[0].query("SELECT FROM django_migrations GROUP BY app, name HAVING count(*) > 1") == []
    assert sum(node.read_log().count("Password:") for node in nodes) == 1


def test_retries_across_nodes_store_and_seal_each_figure_once(nodes):
    with LoadGenerator(nodes, nodes[0].run_checked("create_service", "router")).generate_load() as load:
        nodes[1].kill()
        nodes[1].start("--workers", 1)
    load.assert_stored_exactly_once()


def test_published_change_applies_to_next_submission_on_other_node(nodes, maintainer_keys):
    first, second = nodes
    client = second.make_api_client(first.run_checked("create_service", "sender"))
    body = exactjson.encode(make_figure(basis__method="linear-burn-v1"))
    assert client.post("figures", content=body).status_code == 201
    change_id = propose_change(first, maintainer_keys[0], methods=[{"id": "linear-burn-v1", "state": "retired"}])
    assert approve_change(first, maintainer_keys[1], change_id) == 200
    assert client.post("figures", content=body).json()["errors"][0]["code"] == "method_retired"


def test_deactivated_service_is_refused_despite_cached_key(nodes):
    first, second = nodes
    client = second.make_api_client(first.run_checked("create_service", "deactivated"))
    body = exactjson.encode(make_figure())
    assert client.post("figures", content=body).status_code == 201
    first.query("UPDATE portal_service SET is_active = false WHERE name = 'deactivated' RETURNING id")
    assert client.post("figures", content=body).status_code == 401


def test_rate_limit_is_shared_by_all_nodes(nodes):
    key = nodes[0].run_checked("create_service", "runaway")
    nodes[0].query("UPDATE portal_service SET figures_per_minute = 4 WHERE name = 'runaway' RETURNING id")
    responses = [node.make_api_client(key).post("figures", content=b"{}") for node in nodes * 6]
    minutes = [response.json()["received_at"][:16] for response in responses if response.status_code != 429]
    assert max(map(minutes.count, minutes)) == 4


def test_only_one_concurrent_approval_succeeds(nodes, maintainer_keys):
    author, *reviewers = maintainer_keys
    with ThreadPoolExecutor(2) as pool:
        for index in range(4):
            label = f"label-{index}"
            change_id = propose_change(nodes[0], author, labels=[{"id": label}])
            assert sorted(pool.map(approve_change, nodes, reviewers, [change_id, change_id])) == [200, 409]
            conflicting_ids = [
                propose_change(nodes[0], author, labels=[{"id": label, "state": "retired"}]),
                propose_change(nodes[0], author, methods=[{"id": "evidence-scoped-v1", "labels": [label]}]),
            ]
            assert sorted(pool.map(approve_change, nodes, reviewers, conflicting_ids)) == [200, 409]


def test_session_and_export_work_on_other_node(nodes):
    admin_client = nodes[0].make_admin_client(
        "reader", nodes[0].run_checked("create_user", "reader", "--role", "auditor")
    )
    [(submission_count,)] = nodes[0].query("SELECT count(*) FROM figures_submission")
    assert admin_client.get(f"{nodes[1].url}/admin/submissions/?export=jsonl").text.count("\n") == submission_count


def test_node_with_mismatched_seal_key_logs_error_and_does_not_seal(node):
    digest = node.run_checked("seal")
    node.environment["FIGURE_PORTAL_SEAL_KEY"] = "another"
    node.start()
    wait_until(lambda: "This node seals nothing" in node.read_log())
    assert node.query("SELECT digest FROM figures_seal ORDER BY number DESC LIMIT 1") == [(digest,)]


def test_documented_nginx_configuration_works(node, find_program):
    port, directory = find_free_port(), node.directory
    node.environment["FIGURE_PORTAL_PUBLIC_URL"] = public_url = f"https://localhost:{port}"
    node.start()
    openssl_arguments = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout figures.key -out figures.crt"
    subprocess.run(
        [find_program("openssl"), *openssl_arguments.split()], cwd=directory, check=True, capture_output=True
    )
    [server_block] = re.findall(r"```nginx\n(.*?)```", (PROJECT_ROOT / "docs/operating.md").read_text(), re.DOTALL)
    replacements = {"443": f"127.0.0.1:{port}", ":8000": f":{node.port}", "/etc/ssl/private": str(directory)}
    for documented, actual in replacements.items():
        server_block = server_block.replace(documented, actual)
    temp_path_directives = "".join(
        f"{name}_temp_path {directory};" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (directory / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {directory}/pid; events {{}} "
        f"http {{ access_log off; {temp_path_directives} {server_block} }}"
    )
    ssl_context = ssl.create_default_context(cafile=directory / "figures.crt")
    command = [find_program("nginx"), "-e", "stderr", "-c", directory / "nginx.conf"]
    with (
        run_server_process(command, port),
        httpx.Client(base_url=public_url, verify=ssl_context, headers={"Origin": public_url}) as client,
    ):
        page = client.get("/admin/login/")
        assert "max-age" in page.headers["Strict-Transport-Security"]
        password = re.search(r"Password: (\S+)", node.read_log())[1]
        form = {"username": "admin", "password": password, "csrfmiddlewaretoken": client.cookies["csrftoken"]}
        login_response = client.post("/admin/login/", data=form)
        cookies = login_response.headers.get_list("Set-Cookie")
        assert cookies
        assert all("Secure" in cookie for cookie in cookies)
        assert client.get("/admin/").status_code == 200

        client.headers["Authorization"] = f"Bearer {node.run_checked('create_service', 'router')}"
        assert client.post("/api/v1/figures/batch", content=b"[1, 2]".ljust(8 * 1024 * 1024)).json()["rejected"] == 2
        assert client.get("/api/v1/submissions?limit=1").json()["next"].startswith(public_url)
    assert httpx.get(f"{node.url}/admin/").headers["Location"] == f"{public_url}/admin/"
