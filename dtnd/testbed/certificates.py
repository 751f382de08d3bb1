"""Issues a node's TCPCL certificate, in the profile of RFC 9174, section 4.4.2."""

from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_BUNDLE_EID = x509.ObjectIdentifier("1.3.6.1.5.5.7.8.11")
_BUNDLE_SECURITY = x509.ObjectIdentifier("1.3.6.1.5.5.7.3.35")
_IA5_STRING = 0x16
_PEM = serialization.Encoding.PEM
# No expiry (RFC 5280, section 4.1.2.5): a node's clock may be wrong, and renewal may be impossible.
_VALIDITY = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)


def issue_certificate(node_id: str) -> bytes:
    """Return a new private key followed by its self-signed certificate for `node_id`, in PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    public_key, name = key.public_key(), x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, node_id)])
    eid = x509.OtherName(_BUNDLE_EID, bytes([_IA5_STRING, len(node_id)]) + node_id.encode())
    purposes = [_BUNDLE_SECURITY, ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.SERVER_AUTH]
    signatures_only = x509.KeyUsage(True, False, False, False, False, False, False, False, False)
    certificate = (
        x509.CertificateBuilder(name, name, public_key, x509.random_serial_number(), *_VALIDITY)
        .add_extension(x509.SubjectAlternativeName([eid]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(signatures_only, critical=True)
        .add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(public_key), critical=False)
        .sign(key, hashes.SHA256())
    )
    key_pem = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return key_pem + certificate.public_bytes(_PEM)


def extract_certificate(pem: bytes) -> bytes:
    """Return the certificate in `pem` without the private key. Raise ValueError if there is none."""
    return x509.load_pem_x509_certificate(pem).public_bytes(_PEM)
