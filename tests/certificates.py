"""An authority and the certificates that it signs, made with the `openssl` command."""

import ssl
import subprocess


def openssl(folder, words):
    subprocess.run(["openssl", *words.split()], cwd=folder, check=True, capture_output=True)


class Authority:
    _NEW = "req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"

    def __init__(self, folder):
        self.folder, self.file = folder, str(folder / "ca.pem")
        limits = "-addext basicConstraints=critical,CA:TRUE -addext keyUsage=critical,keyCertSign"
        self._make("ca", f"-subj /CN={folder.name} {limits}")

    def _make(self, name, words):
        identifier = "-addext subjectKeyIdentifier=hash"
        openssl(self.folder, f"{self._NEW} {identifier} -keyout {name}.key -out {name}.pem {words}")

    def issue(self, name, hosts="DNS:localhost,IP:127.0.0.1"):
        """The files of a certificate and its key."""
        if not (self.folder / f"{name}.pem").exists():
            extensions = f"-addext subjectAltName={hosts} -addext authorityKeyIdentifier=keyid"
            self._make(name, f"-subj /CN={name} -CA ca.pem -CAkey ca.key {extensions}")
        return str(self.folder / f"{name}.pem"), str(self.folder / f"{name}.key")

    def server(self, name="server", *, checks_clients=False):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=self.file)
        context.load_cert_chain(*self.issue(name))
        context.verify_mode = ssl.CERT_REQUIRED if checks_clients else ssl.CERT_NONE
        return context

    def client(self, name=None):
        context = ssl.create_default_context(cafile=self.file)
        if name:
            context.load_cert_chain(*self.issue(name))
        return context


def name_in(certificate):
    return dict(pair for names in certificate["subject"] for pair in names)["commonName"]
