"""Certificates for the first two test hosts, made as docs/security.md says, and unsound ones."""

import re
import shutil
import ssl
import subprocess
import tempfile
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/security.md"

# Each unsound kind fits both hosts in every other way.
MORE = """
both="subjectAltName=DNS:odd.example.com,IP:192.0.2.1,IP:192.0.2.2"
$host -subj /CN=twin -addext $both -keyout twin.key -out twin.pem
cp twin.key expired.key
openssl req -new -key expired.key -subj /CN=expired -addext $both |
    openssl x509 -req -copy_extensions copy -CA ca.pem -CAkey ca.key -days 0 -out expired.pem
$new -subj /CN=roi-ca -keyout other-ca.key -out other-ca.pem
${host//ca./other-ca.} -subj /CN=foreign -addext $both -keyout foreign.key -out foreign.pem
$host -subj /CN=c -addext subjectAltName=DNS:c.example.com,IP:192.0.2.99 -keyout c.key -out c.pem
$host -subj /CN=m -addext $both -addext extendedKeyUsage=emailProtection -keyout mail.key -out mail.pem
$host -subj /CN=w -addext 'subjectAltName=DNS:*.example.com,IP:192.0.2.2' -keyout wild.key -out wild.pem
$host -subj /CN=w -addext 'subjectAltName=DNS:*.example.com,DNS:w.example.com' \\
    -keyout mixed.key -out mixed.pem
for team in blue red; do
    $new -days 365 -CA ca.pem -CAkey ca.key -subj /CN=$team -keyout $team-ca.key -out $team-ca.pem
    ${host//ca./$team-ca.} -subj /CN=$team-host -addext $both -keyout $team.key -out $team-alone.pem
    cat $team-alone.pem $team-ca.pem > $team.pem
done
cp blue.key blue-alone.key
cp blue.key blue-whole.key
cat blue.pem ca.pem > blue-whole.pem
openssl pkey -in a.key -aes128 -passout pass:secret -out locked.key
chmod -R a+rX .
cp a.key closed.key
chmod 0 closed.key
"""


def commands_on_page(number):
    return re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL)[number]


class Certificates:
    def __init__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="roi-tls-"))
        subprocess.run(["bash", "-ec", commands_on_page(0) + MORE], cwd=self.directory, check=True)

    def settings(self, name):
        """As Target.start() takes them."""
        return {"tls_ca": self.directory / "ca.pem", "tls_cert": self.directory / f"{name}.pem",
                "tls_key": self.directory / f"{name}.key"}

    def env(self, name):
        return {f"ROI_{setting.upper()}": str(path) for setting, path in self.settings(name).items()}

    def wrap(self, connection, name=None, version=ssl.TLSVersion.TLSv1_3):
        """Python's own TLS, as a caller."""
        context = ssl.create_default_context(cafile=self.directory / "ca.pem")
        context.check_hostname = False
        context.verify_flags = ssl.VERIFY_DEFAULT
        context.maximum_version = version
        if name:
            context.load_cert_chain(self.directory / f"{name}.pem", self.directory / f"{name}.key")
        return context.wrap_socket(connection)

    def close(self):
        shutil.rmtree(self.directory)
