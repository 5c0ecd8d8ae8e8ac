"""Where credentials come from when `storage` has none. One proxy stands in for stores and token services."""

import datetime
import hashlib
import ipaddress
import json
import os
import ssl
import time
import urllib.parse
from pathlib import Path

import boto3
import botocore.credentials
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

import jax_pretrain_data as jpd
from tests.storage import emulators
from tests.storage.proxy import Answer, Proxy
from tests.storage.support import cached_loader, filesystem, write_shards
from tests.storage.test_credentials import chain
from tests.support import assert_same_batch

pytestmark = pytest.mark.usefixtures("only_loopback")

FAR_FUTURE = "2999-01-01T00:00:00Z"


class Cloud:
    """Answers the paths in `services`, and notes the headers of every other request."""

    def __init__(self, proxy, bucket):
        self.url, self.bucket = f"http://127.0.0.1:{proxy.port}", bucket
        self.services, self.headers = {}, []
        proxy.fault = self._answer
        bucket.put("a", b"a")

    def _answer(self, request):
        if (service := self.services.get(request.path.partition("?")[0])) is None:
            self.headers.append(request.headers)
            return None
        answer = service(request) if callable(service) else service
        return answer if isinstance(answer, Answer) else Answer(200, json.dumps(answer).encode())

    def open(self, scheme, **storage):
        return filesystem({"endpoint": self.url} | storage).file(f"{scheme}://{self.bucket.name}/a")

    def sent(self, scheme, **storage):
        """The headers of a read."""
        assert self.open(scheme, **storage).read(0, 1) == b"a"
        return self.headers[-1]


@pytest.fixture
def cloud(proxy, s3):
    return Cloud(proxy, s3)


def save(name, text):
    path = Path.home() / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return str(path)


def aws_keys(profile, key, token="none"):
    return f"[{profile}]\naws_access_key_id={key}\naws_secret_access_key=SECRET\naws_session_token={token}\n"


def signer(headers):
    """The key, the region and the session token."""
    key, _, region = headers["Authorization"].partition("Credential=")[2].split("/")[:3]
    return key, region, headers["X-Amz-Security-Token"]


class TestAws:
    def test_variables_beat_a_profiles_keys_but_keep_its_region_and_endpoint(self, cloud, monkeypatch):
        save(".aws/credentials", aws_keys("default", "FILE") + f"region=eu-west-1\nendpoint_url={cloud.url}")
        for name, value in {"ACCESS_KEY_ID": "ENV", "SECRET_ACCESS_KEY": "s", "SESSION_TOKEN": "t"}.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        assert signer(cloud.sent("s3", endpoint=None)) == ("ENV", "eu-west-1", "t")

    def test_profiles_with_their_regions(self, cloud, monkeypatch):
        save(".aws/credentials", aws_keys("default", "USUAL", "one") + aws_keys("lab", "LAB", "two"))
        save(".aws/config", "[profile lab]\nregion=eu-west-1\n")
        assert signer(cloud.sent("s3")) == ("USUAL", "us-east-1", "one")
        monkeypatch.setenv("AWS_PROFILE", "lab")
        assert signer(cloud.sent("s3")) == ("LAB", "eu-west-1", "two")
        monkeypatch.setenv("AWS_REGION", "eu-west-2")
        assert signer(cloud.sent("s3"))[1] == "eu-west-2"
        assert signer(cloud.sent("s3", region="eu-west-3"))[1] == "eu-west-3"
        assert signer(cloud.sent("s3", access_key_id="OWN", secret_access_key="s")) == (
            "OWN",
            "eu-west-2",
            None,
        )

    def test_a_profiles_keys_go_to_its_own_endpoint(self, cloud, monkeypatch):
        path = save("elsewhere", aws_keys("default", "MINIO") + f"endpoint_url={cloud.url}\n")
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", path)
        assert signer(cloud.sent("s3", endpoint=None))[0] == "MINIO"

    def test_a_new_session_token_in_the_file_is_taken_up(self, cloud, limits):
        limits(aws_lease_seconds=0)
        save(".aws/credentials", aws_keys("default", "KEY", "old"))
        file = cloud.open("s3")
        save(".aws/credentials", aws_keys("default", "KEY", "new"))
        time.sleep(0.2)  # obstore asks at most ten times a second.
        assert file.read(0, 1) == b"a"
        assert [signer(headers)[2] for headers in cloud.headers] == ["old", "new"]

    def test_a_role(self, cloud, s3, monkeypatch):
        save(".aws/credentials", aws_keys("base", "BASE"))
        save(".aws/config", "[default]\nsource_profile=base\nrole_arn=arn:aws:iam::123456789012:role/train\n")
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", f"http://127.0.0.1:{s3.port}")
        key, _, token = signer(cloud.sent("s3"))
        assert key.startswith("ASIA") and token != "none"

    @pytest.mark.parametrize(
        ("status", "code", "tries"),
        [(400, "Throttling", 5), (503, "Unavailable", 2), (403, "AccessDenied", 1)],
    )
    def test_the_token_service_is_retried_unless_it_refuses(
        self, cloud, s3, monkeypatch, status, code, tries
    ):
        save(".aws/credentials", aws_keys("base", "BASE"))
        save(".aws/config", "[default]\nsource_profile=base\nrole_arn=arn:aws:iam::123456789012:role/train\n")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # boto3's own, between which it sleeps
        refusal = Answer(
            status, f"<ErrorResponse><Error><Code>{code}</Code></Error></ErrorResponse>".encode()
        )
        with Proxy(s3.port) as service:
            monkeypatch.setenv("AWS_ENDPOINT_URL_STS", f"http://127.0.0.1:{service.port}")
            service.spoil(*[refusal] * max(1, tries - 1))
            if tries == 1:
                with pytest.raises(PermissionError, match="The AWS profile gave no credentials"):
                    cloud.open("s3", retries=1)
            else:
                assert signer(cloud.sent("s3", retries=1))[0].startswith("ASIA")
            assert len(service.requests) == tries

    def test_sso(self, cloud, monkeypatch):
        start = "https://example.awsapps.com/start"
        keys = f"sso_start_url={start}\nsso_region=us-east-1\nsso_account_id=1\nsso_role_name=train\n"
        save(".aws/config", f"[default]\n{keys}")
        monkeypatch.setenv("AWS_ENDPOINT_URL_SSO", cloud.url)
        monkeypatch.setattr(botocore.credentials.SSOProvider, "_SSO_TOKEN_CACHE_DIR", str(Path.home()))
        with pytest.raises(PermissionError, match="The AWS profile gave no credentials .*`aws sso login`"):
            cloud.open("s3")
        login = {"accessToken": "login", "expiresAt": FAR_FUTURE}
        save(f"{hashlib.sha1(start.encode()).hexdigest()}.json", json.dumps(login))
        role = {"accessKeyId": "SSO", "secretAccessKey": "s", "sessionToken": "t", "expiration": 32e12}
        cloud.services["/federation/credentials"] = {"roleCredentials": role}
        assert signer(cloud.sent("s3")) == ("SSO", "us-east-1", "t")

    def test_a_profile_without_credentials_leaves_them_to_the_machines_role(self, cloud, monkeypatch):
        save(".aws/config", f"[default]\nregion=eu-west-1\nendpoint_url={cloud.url}\n")
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", cloud.url)
        roles = "/latest/meta-data/iam/security-credentials/"
        role = {"AccessKeyId": "MACHINE", "SecretAccessKey": "s", "Token": "t", "Expiration": FAR_FUTURE}
        cloud.services |= {
            "/latest/api/token": Answer(200, b"t"),
            roles: Answer(200, b"r"),
            f"{roles}r": role,
        }
        assert signer(cloud.sent("s3", endpoint=None)) == ("MACHINE", "eu-west-1", "t")

    @pytest.mark.parametrize(
        ("config", "profile", "reason"),
        [
            ("", "typo", "ProfileNotFound"),
            ("SECRET", "default", "ConfigParseError"),
            (
                "[default]\ncredential_process=sh -c 'echo SECRET >&2; exit 1'",
                "default",
                "CredentialRetrieval",
            ),
        ],
    )
    def test_a_broken_profile_is_explained_unquoted(self, cloud, monkeypatch, config, profile, reason):
        save(".aws/config", config)
        monkeypatch.setenv("AWS_PROFILE", profile)
        with pytest.raises(jpd.ConfigError, match=f"storage: cannot use the AWS profile .{reason}") as caught:
            cloud.open("s3")
        assert "SECRET" not in repr(chain(caught.value))


@pytest.fixture
def any_host(monkeypatch):
    """A proxy that answers for every host, as if it had an object of one byte. It notes the requests."""
    names = ["s3.eu-west-1.amazonaws.com", "store.test", "web.store.test"]
    names += [f"*.{name}" for name in names] + ["*.s3express-euw1-az1.eu-west-1.amazonaws.com"]
    keys = (
        "<AccessKeyId>SESSION</AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>"
    )
    session = f"<Result><Credentials>{keys}<Expiration>{FAR_FUTURE}</Expiration></Credentials></Result>"
    asked = []

    def answer(request):
        asked.append((request.headers["Host"], urllib.parse.urlsplit(request.path).path, request.headers))
        if request.path.endswith("?session"):
            return Answer(200, session.encode())
        return Answer(200, b"a", {"ETag": '"1"', "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"})

    with Proxy(None) as server:
        server.fault, (server.tls, certificate) = answer, self_signed(map(x509.DNSName, names))
        for scheme in ("http", "https"):
            monkeypatch.setenv(f"{scheme}_proxy", f"http://127.0.0.1:{server.port}")
        for variable in ("SSL_CERT_FILE", "AWS_CA_BUNDLE"):
            monkeypatch.setenv(variable, certificate)
        save(".aws/credentials", aws_keys("default", "KEY") + "region=eu-west-1\n")
        yield asked


class TestAddressing:
    @pytest.mark.parametrize("style", ["virtual", "path"])
    @pytest.mark.parametrize(
        "endpoint", ["https://store.test", "http://store.test:90/s3/", "http://127.0.0.2", None]
    )
    def test_each_bucket_is_where_boto3_looks_for_it(self, any_host, style, endpoint):
        save(".aws/config", f"[default]\ns3 =\n  addressing_style = {style}\n")
        files, client = (
            filesystem({"endpoint": endpoint}),
            boto3.Session().client("s3", endpoint_url=endpoint),
        )
        odd_names = ["with.dot", "Old_Name"] * (endpoint != "http://127.0.0.2")  # boto3 fails with those.
        for bucket in ("web", "code", *odd_names):
            client.head_object(Bucket=bucket, Key="a")
            assert files.file(f"s3://{bucket}/a").size == 1
            assert any_host[-1][:2] == any_host[-2][:2]

    def test_one_buckets_endpoint_never_stands_for_another_bucket(self, any_host, monkeypatch):
        monkeypatch.setenv("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "true")
        files = filesystem({"endpoint": "https://web.store.test"})
        files.file("s3://web/a"), files.file("s3://code/a")
        assert [host for host, _, _ in any_host] == ["web.store.test", "code.web.store.test"]

    def test_a_directory_bucket_beside_an_ordinary_one(self, any_host):
        files, bucket = filesystem({}), "web--euw1-az1--x-s3"
        files.file(f"s3://{bucket}/a"), files.file("s3://cache/a")
        zonal = f"{bucket}.s3express-euw1-az1.eu-west-1.amazonaws.com"
        assert [(host, path, signer(headers)[0]) for host, path, headers in any_host] == [
            (zonal, "/", "KEY"),
            (zonal, "/a", "SESSION"),
            ("s3.eu-west-1.amazonaws.com", "/cache/a", "KEY"),
        ]


def as_pem(key):
    encoding = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return key.private_bytes(*encoding).decode()


def service_account(cloud):
    cloud.services["/oauth"] = {"access_token": "of-the-source", "expires_in": 3600}
    key = as_pem(rsa.generate_private_key(65537, 2048))
    names = {"client_email": "source@example.com", "private_key_id": "1", "token_uri": f"{cloud.url}/oauth"}
    return {"type": "service_account", "private_key": key, **names}


def external_account(cloud):
    cloud.services["/sts"] = {"access_token": "federated", "expires_in": 3600}
    return {
        "type": "external_account",
        "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/a/providers/b",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{cloud.url}/sts",
        "credential_source": {"file": save("subject", "SECRET")},
    }


def self_signed(hosts):
    """A server's TLS context, and the path of its certificate."""
    key, name = rsa.generate_private_key(65537, 2048), x509.Name.from_rfc4514_string("CN=stand-in")
    dates = datetime.datetime(2020, 1, 1), datetime.datetime(2999, 1, 1)
    request = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates).add_extension(
        x509.SubjectAlternativeName(hosts), critical=False
    )
    certificate = request.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(save("server.pem", certificate + as_pem(key)))
    return tls, save("certificate.pem", certificate)


@pytest.fixture
def impersonation(s3, monkeypatch):
    """The key that names Google's service for it, which must speak TLS."""
    tls, certificate = self_signed([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", certificate)
    service = Proxy(s3.port)
    service.socket = tls.wrap_socket(service.socket, server_side=True)
    token = json.dumps({"accessToken": "impersonated", "expireTime": FAR_FUTURE}).encode()
    service.fault = lambda request: Answer(200, token)
    with service:
        path = "v1/projects/-/serviceAccounts/train@example.com:generateAccessToken"
        yield {"service_account_impersonation_url": f"https://127.0.0.1:{service.port}/{path}"}


def log_in(credentials):
    save(".config/gcloud/application_default_credentials.json", json.dumps(credentials))


class TestGoogle:
    @pytest.mark.parametrize("variable", [None, "GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG"])
    def test_an_external_account_wherever_its_file_is(self, cloud, monkeypatch, variable):
        if variable:
            path = save("other/application_default_credentials.json", json.dumps(external_account(cloud)))
            monkeypatch.setenv(variable, os.path.dirname(path) if variable == "CLOUDSDK_CONFIG" else path)
        else:
            log_in(external_account(cloud))
        assert cloud.sent("gs")["Authorization"] == "Bearer federated"

    def test_an_external_account_that_impersonates(self, cloud, impersonation):
        log_in(external_account(cloud) | impersonation)
        assert cloud.sent("gs")["Authorization"] == "Bearer impersonated"

    def test_an_impersonated_service_account(self, cloud, impersonation):
        pytest.importorskip("google.auth", "2.63", reason="older ones ask Google, whatever the file names")
        source = {"source_credentials": service_account(cloud)}
        log_in({"type": "impersonated_service_account", **source, **impersonation})
        assert cloud.sent("gs")["Authorization"] == "Bearer impersonated"

    def test_a_service_accounts_key(self, cloud):
        log_in(service_account(cloud))
        assert cloud.sent("gs")["Authorization"].startswith("Bearer ey")  # It signs its own token.

    def test_a_token_service_is_retried_unless_it_refuses(self, cloud):
        log_in(external_account(cloud))
        answers = [cloud.services["/sts"], Answer(503, b"{}")]
        cloud.services["/sts"] = lambda request: answers.pop()
        assert cloud.sent("gs")["Authorization"] == "Bearer federated"
        cloud.services["/sts"] = Answer(400, b'{"error": "invalid_grant", "error_description": "SECRET"}')
        with pytest.raises(
            PermissionError, match="credentials.json' gave no credentials .*gcloud auth"
        ) as caught:
            cloud.open("gs")
        assert "SECRET" not in repr(chain(caught.value))

    @pytest.mark.parametrize("content", ["SECRET", '{"type": "SECRET"}', '{"type": "external_account"}'])
    def test_a_broken_file_is_named_unquoted(self, cloud, monkeypatch, content):
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", save("key.json", content))
        with pytest.raises(
            jpd.ConfigError, match="cannot use the Google credentials in .*key.json"
        ) as caught:
            cloud.open("gs")
        assert "SECRET" not in repr(chain(caught.value))


def test_googles_token_never_reaches_the_s3_server(cloud, s3, tmp_path):
    log_in(external_account(cloud))
    data, to_s3 = write_shards(tmp_path), []
    with Proxy(s3.port) as s3_server:
        s3_server.fault = lambda request: to_s3.append(request.headers["Authorization"])
        storage = s3.storage(s3_server.port)
        keys = {"path": s3.upload(data), "cache_dir": f"gs://{s3.name}/cache"}
        with pytest.raises(jpd.ConfigError, match="storage.endpoint: it is one URL"):
            cached_loader(**keys, storage=storage)
        only_s3 = storage | {"endpoint": {"s3": storage["endpoint"]}, "retries": 0}
        with pytest.raises(OSError, match=r"dns error.*gs://"):  # Google's own address is out of reach here.
            cached_loader(**keys, storage=only_s3)
        cached_loader(
            keys["path"], cache_dir=f"{s3.url}/cache", storage=storage
        )  # moto takes only S3's uploads.
        for file in filesystem(storage).under(f"{s3.url}/cache"):
            s3.put(file.path.removeprefix(f"{s3.url}/"), file.read(0, file.size))
        both = storage | {"endpoint": {"s3": storage["endpoint"], "gs": cloud.url}}
        assert_same_batch(cached_loader(**keys, storage=both).batch(0), cached_loader(data).batch(0))
    assert {headers["Authorization"] for headers in cloud.headers} == {"Bearer federated"}
    assert all(emulators.KEY_ID in authorization for authorization in to_s3)


@pytest.mark.parametrize(("scheme", "variable"), [("s3", "AWS"), ("gs", "GOOGLE")])
def test_a_public_bucket_gets_no_credentials(cloud, monkeypatch, scheme, variable):
    save(".aws/credentials", aws_keys("default", "FILE"))
    log_in(external_account(cloud))
    monkeypatch.setenv(f"{variable}_SKIP_SIGNATURE", "true")
    assert "Authorization" not in cloud.sent(scheme)


def test_the_requester_pays(cloud, monkeypatch):
    save(".aws/credentials", aws_keys("default", "FILE"))
    log_in(external_account(cloud))
    monkeypatch.setenv("AWS_REQUEST_PAYER", "true")
    monkeypatch.setenv("GOOGLE_CLOUD_QUOTA_PROJECT", "lab")
    assert cloud.sent("s3")["X-Amz-Request-Payer"] == "requester"
    assert cloud.sent("gs")["X-Goog-User-Project"] == "lab"
