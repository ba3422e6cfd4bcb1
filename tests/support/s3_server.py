"""seaweedfs as an S3 server on loopback."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import uuid

from harness import wait_for

KEY, SECRET = "tester", "not-to-be-logged"


def program():
    return shutil.which("weed")


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


class Server:
    def __init__(self, folder):
        self.folder, self.process = folder, None
        names = [f"{part}.port{kind}" for part in PARTS for kind in ("", ".grpc")]
        self.ports = dict(zip(names, _free_ports(len(names)), strict=True))
        self.environ = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            # Nothing but this server is ever asked, for credentials either.
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        user = {"name": KEY, "credentials": credentials, "actions": ["Admin", "Read", "Write"]}
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))

    @property
    def files(self):
        import s3fs

        options = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
        return s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False, **options)

    def start(self):
        options = {
            "dir": self.folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 20,
            "s3.config": self.folder / "users.json",
            "s3.port.iceberg": 0,
            **self.ports,
        }
        with (self.folder / "log").open("a") as log:
            command = [program(), "server", "-s3", *(f"-{k}={v}" for k, v in options.items())]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder)
        wait_for(self._serves, "the S3 server")

    def _serves(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()[-2000:]
        files = self.files
        files.retries = 1
        try:
            if not files.exists("runs"):
                files.mkdir("runs")
            files.pipe_file("runs/probe", b"probe" * 1000)
            return files.cat_file("runs/probe")
        except Exception:
            return False

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def new_run(self):
        return f"s3://runs/{uuid.uuid4().hex}/run"


PARTS = ("master", "volume", "filer", "s3")
