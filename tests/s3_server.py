"""An S3-compatible server in a thread: moto, behind a gate that counts, checks keys and fails."""

import logging
import threading
import uuid
from typing import NamedTuple

import boto3
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

KEY, SECRET = "KEYFORTESTS", "12/Zq7+hidden/Xw9+end"
# Without these, the clients would ask a cloud's metadata address for a region and credentials.
OFFLINE = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
LOGIN = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}


class Seen(NamedTuple):
    method: str
    path: str
    query: str
    size: int


class S3Server:
    """Use it in a `with`. Port 0 takes a free one. Only `KEY` is let in; secrets are not checked.

    `fault` may give an HTTP status to answer a request with.
    """

    def __init__(self, host="127.0.0.1", port=0):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.requests = []
        self.fault = lambda request: None
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._server = make_server(host, port, self._answer, threaded=True)
        self.url = f"http://{host}:{self._server.port}"
        self.client = boto3.client(
            "s3",
            endpoint_url=self.url,
            region_name="us-east-1",
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
        )

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()

    def new_bucket(self):
        name = f"bucket-{uuid.uuid4().hex[:8]}"
        self.client.create_bucket(Bucket=name)
        return name

    def uri(self, bucket, path="runs", login=""):
        return f"s3://{login}{bucket}/{path}?endpoint_override={self.url}"

    def objects(self, bucket):
        """Every object's content, by its key."""
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket)
        keys = [item["Key"] for page in pages for item in page.get("Contents", []) if item["Size"]]
        return {key: self.client.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}

    def _answer(self, environ, start_response):
        request = Request(environ)
        seen = Seen(
            request.method, request.path, request.query_string.decode(), request.content_length or 0
        )
        self.requests.append(seen)
        if f"Credential={KEY}/" not in request.headers.get("Authorization", ""):
            status, code = 403, "InvalidAccessKeyId"
        elif status := self.fault(seen):
            code = "ServiceUnavailable" if status >= 500 else "InvalidRequest"
        else:
            return self._moto(environ, start_response)
        request.get_data()
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
        return Response(body, status, mimetype="application/xml")(environ, start_response)
