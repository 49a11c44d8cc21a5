"""What docs/operating.md says of checksums and the least policy, and links for other regions."""

import re
from types import SimpleNamespace

import httpx
import pytest
from botocore.client import BaseClient

from calibrant.jobs.retention import GarbageCollector, Policy
from calibrant.spec import JobSpec
from calibrant.store import open_store
from tests.support.fleet import ROOT, Fleet
from tests.support.models import conv_model, write_conv_shards
from tests.support.relay import Relay
from tests.support.servers import MinioServer

MANUAL = (ROOT / "docs/operating.md").read_text()


def test_a_link_works_for_a_bucket_outside_the_default_region(tmp_path, monkeypatch):
    with MinioServer(tmp_path, region="eu-north-1") as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        bucket = server.new_bucket()
        server.client().put_object(Bucket=bucket, Key="key", Body=b"engine")
        link = open_store(f"s3://{bucket}").download_link("key", "model.plan")
        assert ("eu-north-1" in link, httpx.get(link).content) == (True, b"engine")


def test_on_aws_a_link_leads_to_the_regions_own_host(monkeypatch):
    answer = {"ResponseMetadata": {"HTTPHeaders": {"x-amz-bucket-region": "ap-east-1"}}}
    monkeypatch.setattr(BaseClient, "_make_api_call", lambda *_: answer)  # Nothing is sent anywhere.
    link = httpx.URL(open_store("s3://engines/prefix").download_link("key", "model.plan"))
    assert (link.host, link.path) == ("engines.s3.ap-east-1.amazonaws.com", "/prefix/key")
    assert "/ap-east-1/" in link.params["X-Amz-Credential"]


@pytest.mark.parametrize("as_the_manual_says", [False, True])
def test_the_manuals_setting_turns_checksums_off(
    minio_server, bucket, monkeypatch, tmp_path, as_the_manual_says
):
    for name, value in re.findall(r"(AWS_\w+)=(\w+)", MANUAL) * as_the_manual_says:
        monkeypatch.setenv(name, value)
    (tmp_path / "file").write_bytes(b"content")
    with Relay(minio_server.port) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
        store = open_store(f"s3://{bucket}")
        store.write("a", tmp_path / "file")
        store.create("b", store.read("a"))
        store.copy("b", "c")
    sent = {name.lower() for _, _, headers in relay.requests for name in headers}
    assert any("checksum" in name for name in sent) != as_the_manual_says


def test_a_fleet_works_under_the_manuals_policy(minio_server, bucket, redis_url, monkeypatch, tmp_path):
    datasets = minio_server.new_bucket()
    inputs = open_store(f"s3://{datasets}")
    inputs.write("model.onnx", conv_model().SerializeToString())
    for shard in write_conv_shards(tmp_path / "calib", 2).iterdir():
        inputs.write(f"calib/{shard.name}", shard)
    policy = re.search(r"(?s)```json(.*?)```", MANUAL)[1].replace(":ml", f":{bucket}")
    role = {"RoleArn": "arn:minio:iam:::role/any", "RoleSessionName": "test"}
    granted = minio_server.client("sts").assume_role(
        **role, Policy=policy.replace(":datasets", f":{datasets}")
    )
    keys = SimpleNamespace(**granted["Credentials"])
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys.AccessKeyId)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", keys.SecretAccessKey)
    monkeypatch.setenv("AWS_SESSION_TOKEN", keys.SessionToken)
    with pytest.raises(Exception, match="denied"):
        inputs.write("intruder", b"")

    with Fleet(
        tmp_path, redis_url, f"s3://{bucket}/calibrant", allowed_sources=[f"s3://{datasets}/"]
    ) as fleet:
        server = fleet.start_server()
        fleet.start_workers()
        sources = {"model": f"s3://{datasets}/model.onnx", "data": f"s3://{datasets}/calib/"}
        job = fleet.run(JobSpec(**sources, method="max", targets=["t4"], name="conv", promote="production"))
        assert (job.state, fleet.retries(job.id)) == ("succeeded", [])
        engine = httpx.get(
            f"{server.url}/v1/models/conv/engine?gpu=t4&alias=production", follow_redirects=True
        )
        assert engine.content.startswith(b"vtrt")
        assert httpx.post(f"{server.url}/v1/uploads", content=bytes(65 << 20), timeout=60).is_success
        assert httpx.get(f"{server.url}/readyz").is_success
        removed = GarbageCollector(fleet.ledger, fleet.store).collect(Policy(jobs=0, uploads=0, statistics=0))
        assert (removed["uploads"].count, removed["statistics"].count) == (1, 2)
