"""The files in cluster/. Nothing here reaches a cloud, Kubernetes or Docker."""

import json
import os
import re
import shlex
import signal
import subprocess
import tomllib
from pathlib import Path

import jsonschema
import pytest
import ray
import yaml
from ray.runtime_env import RuntimeEnv
from test_embedded import dead_end_network, listening_addresses, ours  # noqa: F401
from toys import wait_for

ROOT = Path(__file__).parents[1]
CLUSTER = ROOT / "cluster"
PINNED_RAY = re.search(r"^ray==(.+)", (ROOT / "constraints.txt").read_text(), re.M)[1]
SSH_RANGES = {"203.0.113.7/32": True, "198.51.0.0/16": True, "0.0.0.0/0": False, "0.0.0.0/1": False}
clouds = pytest.mark.parametrize("cloud", ["aws", "gcp"])


def read(name):
    return yaml.safe_load((CLUSTER / name).read_text())


def node_types(cloud):
    config = read(f"{cloud}/cluster.yaml")
    head = config["available_node_types"].pop(config["head_node_type"])
    (worker,) = config["available_node_types"].values()
    return head, worker


def needed_to_install():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    files = {"pyproject.toml", "constraints.txt", project["project"]["readme"]}
    return files | {*wheel["packages"], *wheel["force-include"]}


@clouds
def test_a_cloud_cluster_fits_rays_schema(cloud):
    schema = json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(read(f"{cloud}/cluster.yaml"), schema)


@clouds
def test_a_cloud_cluster_has_a_token_and_a_dashboard_on_loopback(cloud):
    config = read(f"{cloud}/cluster.yaml")
    assert config["auth_mode"] == "token"
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1].split()


@clouds
def test_only_the_gpu_workers_are_spot_and_they_scale_to_zero(cloud):
    head, worker = node_types(cloud)
    assert head["resources"] == {"CPU": 0}
    assert not {"InstanceMarketOptions", "scheduling"} & head["node_config"].keys()
    assert (worker["min_workers"], worker["resources"]["GPU"]) == (0, 1)
    if cloud == "aws":
        assert worker["node_config"]["InstanceMarketOptions"]["MarketType"] == "spot"
    else:
        assert worker["node_config"]["scheduling"]["provisioningModel"] == "SPOT"


@clouds
def test_a_cloud_node_gets_what_installing_needs_and_nothing_else(cloud):
    config = read(f"{cloud}/cluster.yaml")
    uploaded = needed_to_install() | {"cluster/install.sh"}
    assert config["file_mounts"] == {f"~/checkout/{name}": name for name in uploaded}
    assert all((ROOT / name).exists() for name in uploaded)
    # A list that is left out is filled with Ray's own commands.
    assert config["head_setup_commands"] == config["worker_setup_commands"] == []
    assert config["setup_commands"][0].startswith("bash ~/checkout/cluster/install.sh ")


def test_an_image_gets_what_installing_needs_and_nothing_else():
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    rules = [line for line in lines if not line.startswith("#")]
    assert rules[0] == "*"
    assert {rule[1:] for rule in rules if rule.startswith("!")} == needed_to_install()


def test_aws_lets_in_only_ssh_from_a_narrow_range():
    for node in node_types("aws"):  # or Ray makes a group that is open to everyone
        assert node["node_config"]["SecurityGroupIds"] == ["YOUR_SECURITY_GROUP"]
    setup = read("aws/setup.yaml")
    assert setup["Resources"]["Group"]["Properties"]["SecurityGroupIngress"] == [
        {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "CidrIp": {"Ref": "SshFrom"}}
    ]
    assert json.dumps(setup).count("CidrIp") == 1
    pattern = setup["Parameters"]["SshFrom"]["AllowedPattern"]
    assert {cidr: bool(re.fullmatch(pattern, cidr)) for cidr in SSH_RANGES} == SSH_RANGES


def test_aws_nodes_have_a_role_for_the_bucket():
    made = {name: it["Properties"] for name, it in read("aws/setup.yaml")["Resources"].items()}
    for node, kind in zip(node_types("aws"), ("Head", "Worker"), strict=True):
        profile = made[f"{kind}Profile"]
        assert node["node_config"]["IamInstanceProfile"] == {"Name": profile["InstanceProfileName"]}
        assert made[profile["Roles"][0]["Ref"]]["ManagedPolicyArns"] == [{"Ref": "Storage"}]
    statements = made["HeadRole"]["Policies"][0]["PolicyDocument"]["Statement"]
    passed = [it["Resource"] for it in statements if it["Action"] == "iam:PassRole"]
    assert passed == [{"Fn::GetAtt": ["WorkerRole", "Arn"]}]


@pytest.fixture
def gcp_setup(tmp_path):
    """Runs the script with a `gcloud` that only prints its arguments."""
    (tmp_path / "gcloud").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "gcloud").chmod(0o755)
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.defpath}"}
    command = [CLUSTER / "gcp/setup.sh", "YOUR_PROJECT", "bucket"]
    return lambda cidr: subprocess.run(
        [*command, cidr], env=environment, capture_output=True, text=True
    )


def test_gcp_lets_in_only_ssh_from_a_narrow_range(gcp_setup):
    for cidr, allowed in SSH_RANGES.items():
        done = gcp_setup(cidr)
        assert (done.returncode, bool(done.stdout)) == ((0, True) if allowed else (2, False))
    calls = gcp_setup("203.0.113.7/32").stdout
    region, nodes = re.search(
        r"subnets create raytrain .*region=(\S+) --range=(.+)", calls
    ).groups()
    rules = re.findall(r"firewall-rules create .*--allow=(\S+) --source-ranges=(.+)", calls)
    assert rules == [("tcp,udp,icmp", nodes), ("tcp:22", "203.0.113.7/32")]
    for node in node_types("gcp"):  # or Ray takes the default network
        (interface,) = node["node_config"]["networkInterfaces"]
        assert interface["subnetwork"] == f"regions/{region}/subnetworks/raytrain"


def test_gcp_workers_have_an_account_for_the_bucket(gcp_setup):
    (account,) = node_types("gcp")[1]["node_config"]["serviceAccounts"]
    grant = f"--member=serviceAccount:{account['email']} --role=roles/storage.objectAdmin"
    assert f"gs://bucket {grant}" in gcp_setup("203.0.113.7/32").stdout


def test_kuberay_has_a_token_no_outside_port_and_workers_that_scale_to_zero():
    spec = read("kubernetes/ray-cluster.yaml")["spec"]
    assert read("kubernetes/ray-job.yaml")["spec"]["rayClusterSpec"] == spec
    assert spec["rayVersion"] == PINNED_RAY
    assert spec["authOptions"] == {"mode": "token"}
    assert spec["enableInTreeAutoscaling"]
    head, (worker,) = spec["headGroupSpec"], spec["workerGroupSpecs"]
    assert head["serviceType"] == "ClusterIP"
    assert not re.search("hostNetwork|hostPort|enableIngress|headService", json.dumps(spec))
    assert worker["replicas"] == worker["minReplicas"] == 0
    for group in (head, worker):
        assert group["template"]["spec"]["serviceAccountName"] == "raytrain"


def test_a_stopped_job_has_a_minute_to_save():
    environment = read("runtime-env.yaml")
    assert RuntimeEnv(**environment).env_vars() == {
        "RAY_JOB_STOP_SIGNAL": "SIGTERM",
        "RAY_JOB_STOP_WAIT_TIME_S": "60",
    }
    assert yaml.safe_load(read("kubernetes/ray-job.yaml")["spec"]["runtimeEnvYAML"]) == environment


def test_no_file_holds_a_secret_or_installs_raytrain_by_name():
    secret = r"PRIVATE KEY|AKIA[0-9A-Z]{16}|[0-9a-f]{32}|gcp_credentials|aws_credentials"
    for path in CLUSTER.rglob("*"):
        if path.is_file() and path.suffix != ".pyc":
            text = path.read_text().replace("\\\n", " ")
            assert not re.search(secret, text), path
            for words in re.findall(r"(?:pip install|install\.sh) (.*)", text):
                assert not re.search(r"(^|[\s\"'])raytrain\b", words), path


def test_the_local_cluster_stays_on_loopback_and_is_gone_after_ctrl_c(command, ours):  # noqa: F811
    program = [str(CLUSTER / "local.py"), "--nodes=1", "--folder=cluster"]
    process = command.start(program=program, prefix=dead_end_network())
    assert "is up" in process.stdout.readline(), process.stderr.read()
    settings = command.folder / "cluster/env"
    assert settings.stat().st_mode & 0o777 == 0o600
    assert "RAY_AUTH_MODE=token" in shlex.split(settings.read_text())
    assert [it.name() for it in ours()].count("raylet") == 2
    addresses = listening_addresses(process.pid)
    assert len(addresses) >= 5
    for address in addresses:
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback

    (script,) = [it for it in ours() if it.ppid() == process.pid]
    script.send_signal(signal.SIGINT)
    _, err = process.communicate()
    assert process.returncode == 0, err
    wait_for(lambda: not ours(), seconds=10)
    (link,) = json.loads((command.folder / "link.json").read_text())
    assert link["stats64"]["tx"]["packets"] == 0
    assert not settings.exists()
    assert [it.name for it in command.home.iterdir()] == ["ray_results"]
