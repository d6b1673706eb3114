"""Keys and certificates for a broker that speaks TLS."""

import shutil
import subprocess

import pytest


def make_certificates(folder, key_password):
    """`ca`, `broker` and `client`, each as .key and .crt, and broker.pem. Only the client's key has the password."""
    if not shutil.which("openssl"):
        pytest.skip("the certificates are made with openssl, and there is none on PATH")
    signed = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE"
    for name, options in {
        "ca": "-noenc -addext keyUsage=keyCertSign",
        "broker": f"-noenc {signed} -addext subjectAltName=IP:127.0.0.1",
        "client": f"-passout pass:{key_password} {signed}",
    }.items():
        command = f"openssl req -x509 -newkey rsa:2048 -days 2 -subj /CN={name} -keyout {name}.key -out {name}.crt"
        subprocess.run(f"{command} {options}".split(), cwd=folder, check=True, capture_output=True)
    (folder / "broker.pem").write_text((folder / "broker.key").read_text() + (folder / "broker.crt").read_text())
    return folder
