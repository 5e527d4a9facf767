"""`Client` and `translate --server` over TLS."""

import shutil
import subprocess

import grpc
import pytest

from keras_transformer import Client
from keras_transformer.cli.translate import client_options
from keras_transformer.errors import UserError
from keras_transformer.server.app import Server
from tests.server import relay as relays
from tests.server.support import publish
from tests.support import command, unavailable

# Fixtures, for pytest to find here.
short_waits = relays.short_waits


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A self-signed certificate for 127.0.0.1, and its key."""
    if not shutil.which("openssl"):
        unavailable("needs openssl")
    folder = tmp_path_factory.mktemp("pem")
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key.pem -out cert.pem"
    subprocess.run([*make.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=folder, check=True)
    return folder / "cert.pem", folder / "key.pem"


def test_a_label_over_mutual_tls(pem, base_path, asking, tmp_path):
    cert, key = pem
    publish(asking, base_path, 2)
    (tmp_path / "models.config").write_text(
        f'model_config_list {{ config {{ name: "ende" base_path: "{base_path}" model_platform: "tensorflow" '
        'model_version_policy { all {} } version_labels { key: "stable" value: 1 } } }'
    )
    mutual = grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())], cert.read_bytes(), True)
    with Server(
        config_file=tmp_path / "models.config", allow_early_labels=True, credentials=mutual
    ) as server:
        flags = ["--cacert", cert, "--cert", cert, "--key", key, "--model-version", "stable"]
        assert command("translate", "ende", "--server", server.address, *flags, stdin="a").stdout == "A!\n"

        refused = command(
            "translate", "ende", "--server", server.address, "--tls", stdin="a", status=1, fresh=True
        )
        [message] = refused.stderr.splitlines()  # and none of gRPC's log
        assert "not trusted" in message

        def translate(version=None, tls=False, cacert=cert, cert=cert, key=key):
            options = client_options(version, None, tls, cacert, cert, key)
            with Client(server.address, "ende", **options) as client:
                return client.translate(["a"])

        (tmp_path / "notepad.pem").write_text(cert.read_text(), "utf-8-sig", newline="\r\n")
        assert (translate(), translate("1", cacert=tmp_path / "notepad.pem")) == (["A?"], ["A!"])
        with pytest.raises(UserError, match="with the label 'canary'"):
            translate("canary")
        with pytest.raises(UserError, match="not trusted"):
            translate(cacert=None)
        anonymous = {"cert": None, "key": None}
        for lacking in (anonymous, {"cacert": None, **anonymous}):
            with pytest.raises(UserError, match="TLS settings"):
                translate(**lacking)


def test_the_wrong_tls_files(pem, tmp_path):
    cert, key = pem
    (tmp_path / "binary").write_bytes(b"0\x82\x03\xff")
    lock = ["openssl", "pkey", "-in", key, "-out", tmp_path / "locked", "-aes128", "-passout", "pass:word"]
    subprocess.run(lock, check=True)
    for files, cause in [
        ((key, None, None), "holds no certificate"),
        ((tmp_path / "binary", None, None), "holds no certificate"),
        ((tmp_path / "absent", None, None), "Cannot read"),
        ((None, cert, cert), "holds no private key"),
        ((None, cert, tmp_path / "locked"), "passphrase"),
        ((None, cert, None), "go together"),
    ]:
        with pytest.raises(UserError, match=cause):
            client_options(None, None, False, *files)
    assert "need --server" in command("translate", tmp_path, "--tls", status=1).stderr
