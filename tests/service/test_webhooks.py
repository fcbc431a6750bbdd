"""Webhooks, against a loopback server and the convention's own library."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
from sqlalchemy import update
from standardwebhooks import Webhook, WebhookVerificationError

from benchmarks.backends import free_ports
from benchmarks.service.receiver import receiver
from benchmarks.service.requests import Api
from evoprune import SpecError
from evoprune.service.scheduler.webhooks import send_due
from evoprune.service.settings import Settings
from evoprune.service.storage import tables
from evoprune.service.storage.outbox import Outbox
from evoprune.service.storage.transitions import transition
from evoprune.service.webhook_hosts import allowed_url
from tests.service.support import on_both_backends, remote, script, spec_with
from tests.support import eventually


@pytest.fixture
def send(backends):
    """Sends what is due, as if any pause were over."""

    def send(hosts="127.0.0.1"):
        with backends.engine.begin() as connection:
            connection.execute(update(tables.webhooks).values(due=0))
        send_due(replace(backends, settings=Settings(webhook_hosts=hosts)))

    return send


def ended_with(jobs, url):
    return jobs.cancel(jobs.submit(spec_with(webhook=url), []).id).id


def test_each_end_of_a_job_is_told_once_and_signed(serving, uploaded):
    with receiver() as (url, received), serving(webhook_hosts="127.0.0.1") as http:
        api, spec = Api(http), uploaded(http, **script("bad-input", ""), name='Übung "1"', webhook=f"{url}/hook?a=1")
        job_id = api.wait(api.submit(**spec))["id"]
        eventually(lambda: received)
        http.post(f"/v1/jobs/{job_id}/resume")
        eventually(
            lambda: len(received) == 2 and http.get(f"/v1/jobs/{job_id}").json()["webhook_status"] == "delivered"
        )
        secret, renewed = (remote(http, "webhook-secret", *flags).stdout.strip() for flags in ([], ["--renew"]))
        refused = http.post("/v1/jobs", json=spec | {"webhook": "https://hooks.invalid/"})
    failed, succeeded = (Webhook(secret).verify(each.body, each.headers) for each in received)
    assert (failed["type"], succeeded["type"], received[0].path) == ("job.failed", "job.succeeded", "/hook?a=1")
    assert succeeded["data"].items() >= {"id": job_id, "name": 'Übung "1"', "verdict": "verified"}.items()
    with pytest.raises(WebhookVerificationError):
        Webhook(renewed).verify(received[0].body, received[0].headers)
    assert (refused.status_code, refused.json()["errors"][0]["field"]) == (422, "webhook")


@on_both_backends
def test_it_is_repeated_under_one_id_and_outlasts_its_sender_and_its_job(backends, jobs, send):
    with receiver(iter([500, 307, 200]).__next__) as (url, received):
        job_id = ended_with(jobs, url)
        assert Outbox(backends.engine).take(seconds=30) and not Outbox(backends.engine).take(seconds=30)  # It died.
        send()
        assert jobs.get(job_id).webhook_status == "pending after try 2: the host answered 500"
        jobs.delete(job_id)
        for _ in range(3):
            send()
    assert [(each.path, each.status) for each in received] == [("/", 500), ("/", 307), ("/", 200)]
    assert len({(each.headers["webhook-id"], each.body) for each in received}) == 1


def test_it_is_given_up_when_the_host_says_so_or_never_answers(jobs, send, monkeypatch):
    monkeypatch.setattr("evoprune.service.scheduler.webhooks._MOST_TRIES", 3)
    with receiver(lambda: 410) as (url, _):
        gone, silent = ended_with(jobs, url), ended_with(jobs, f"http://127.0.0.1:{free_ports(1)[0]}")
        for _ in range(4):
            send()
    assert jobs.get(gone).webhook_status == "given up after try 1: the host answered 410"
    assert jobs.get(silent).webhook_status == "given up after try 3: the host did not answer (ConnectError)"


def test_a_fault_on_the_servers_side_counts_as_a_try(jobs, send, monkeypatch):
    monkeypatch.setattr("httpx.Client", Mock(side_effect=FileNotFoundError))  # as with a wrong SSL_CERT_FILE
    job_id = ended_with(jobs, "http://127.0.0.1/")
    send()
    assert jobs.get(job_id).webhook_status == "pending after try 1: the server could not send it (FileNotFoundError)"


@on_both_backends
def test_one_owners_backlog_does_not_hold_up_anothers_webhook(backends):
    for owner in ("many", "many", "few"):
        ended_with(backends.jobs(owner), "http://127.0.0.1/")
    assert Outbox(backends.engine).take(seconds=30).owner == "few"


def test_a_jobs_status_is_that_of_its_latest_webhook(backends, jobs, queue, scheduler):
    outbox, job_id = Outbox(backends.engine), jobs.submit(spec_with(webhook="http://127.0.0.1/"), []).id
    queue.fail(scheduler().claim_job().claim, "It broke.", "failure")
    earlier = outbox.take(seconds=30)
    with backends.engine.begin() as connection:
        transition(connection, backends.settings, tables.jobs.c.id == job_id, "queued", "Resumed", error=None)
    jobs.cancel(job_id)
    outbox.settle(outbox.take(seconds=30), "delivered")
    outbox.settle(earlier, "given up")
    assert jobs.get(job_id).webhook_status == "delivered"


def test_a_host_that_was_taken_off_the_list_gets_nothing_more(jobs, send):
    with receiver() as (url, received):
        job_id = ended_with(jobs, url)
        send(hosts="")
    assert not received and "EVOPRUNE_WEBHOOK_HOSTS" in jobs.get(job_id).webhook_status


@pytest.mark.parametrize(
    ("url", "is_allowed"),
    [
        ("https://Hooks.invalid/a?b=c", True),
        ("http://hooks.invalid:81/", True),
        ("http://ci.invalid:8080", True),
        ("http://[::1]:9/", True),
        ("http://ci.invalid/", False),
        ("https://hooks.invalid.other.invalid/", False),
        ("https://sub.hooks.invalid/", False),
        ("https://hooks.invalid@other.invalid/", False),
        ("https://other.invalid\\@hooks.invalid/", False),
        ("https://other.invalid#hooks.invalid", False),
        ("https://hooks.invalid:99999/", False),
        ("https://hooks.invalid/\r\nHost: other", False),
        ("https://hooks.invalid:0/", False),
        ("ftp://hooks.invalid/", False),
        ("hooks.invalid", False),
    ],
)
def test_only_listed_hosts_are_taken(url, is_allowed):
    """Nothing is sent."""
    settings = Settings(webhook_hosts="hooks.invalid, CI.invalid:8080,[::1]")
    if is_allowed:
        assert allowed_url(url, settings) == url
    with pytest.raises(SpecError, match="webhook: "):
        allowed_url(url, Settings() if is_allowed else settings)


@pytest.mark.parametrize("host", ["https://ci.invalid", "*.invalid", "ci.invalid/hook", "ci.invalid:99999", "::1"])
def test_a_listed_host_that_could_match_nothing_is_refused_at_the_start(host):
    with pytest.raises(SpecError, match=r"EVOPRUNE_WEBHOOK_HOSTS: '.*' is not HOST or HOST:PORT"):
        Settings(webhook_hosts=f"hooks.invalid,{host}")
