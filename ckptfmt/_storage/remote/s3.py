"""S3, by its own calls. s3fs's file object commits a partial upload when it is collected."""

import errno
from typing import Any, ClassVar

import aiohttp
from botocore.exceptions import BotoCoreError
from fsspec.asyn import sync

from ckptfmt._model.errors import UsageError
from ckptfmt._storage.files import OpenFile
from ckptfmt._storage.remote.driver import Driver, Upload, facts_from, replaced, require_file
from ckptfmt._storage.remote.ranges import RangedFile


class S3(Driver):
    options: ClassVar = {"use_listings_cache": False}

    def open(self, url: str) -> OpenFile:
        info = self.system.info(self.path_of(url))
        size, tag = require_file(facts_from(info)).size, info.get("ETag")
        target = self._target(url) | ({"IfMatch": tag} if tag else {})

        def fetch(start: int, end: int) -> bytes:
            span = f"{start}-{end - 1}"
            try:
                response = self.system.call_s3("get_object", Range=f"bytes={span}", **target)
            except OSError as error:
                if _code(error) in ("PreconditionFailed", "412", "InvalidRange"):
                    raise replaced() from error
                raise
            # Not every server heeds If-Match, or Range.
            if tag and response.get("ETag", tag) != tag:
                refusal = replaced()
            elif response.get("ContentRange", f"bytes 0-{size - 1}/{size}") != (
                f"bytes {span}/{size}"
            ):
                refusal = OSError(errno.EIO, f"the server did not send the bytes {span}")
            else:
                data: bytes = sync(self.system.loop, _read, response["Body"])
                return data
            self.system.loop.call_soon_threadsafe(response["Body"].close)
            raise refusal

        return RangedFile(url, size, fetch)

    def entries(self, path: str) -> Any:
        # If there are none, `ls` goes on to list the parent, which may be a whole bucket.
        return sync(self.system.loop, self.system._lsdir, path)

    def remove_folder(self, url: str) -> None:
        """Some servers keep an empty folder, as an object whose key ends in a slash."""
        bucket, key, _ = self.system.split_path(self.path_of(url))
        if key and not self.listing(url) and not self.system.isfile(self.path_of(url)):
            self.system.call_s3("delete_object", Bucket=bucket, Key=f"{key}/")

    def upload(self, url: str, size: int, part_count: int) -> Upload:
        target = self._target(url)
        if not target["Key"] or "VersionId" in target:
            raise UsageError("an output needs a bucket and a key, and no version")
        return (_Multipart if part_count > 1 else _Single)(self.system, target)

    def _target(self, url: str) -> dict[str, str]:
        bucket, key, version = self.system.split_path(self.path_of(url))
        return {"Bucket": bucket, "Key": key} | ({"VersionId": version} if version else {})


async def _read(body: Any) -> bytes:
    try:
        return bytes(await body.read())
    except (aiohttp.ClientError, BotoCoreError, TimeoutError):
        return b""
    finally:
        body.close()


def _code(error: OSError) -> str | None:
    response = getattr(error.__cause__, "response", None) or {}
    code: str | None = response.get("Error", {}).get("Code")
    return code


class _Single(Upload):
    def __init__(self, system: Any, target: dict[str, str]) -> None:
        self._call, self._target, self._data = system.call_s3, target, b""

    def send(self, index: int, part: bytes) -> None:
        self._data = part

    def commit(self) -> None:
        self._call("put_object", Body=self._data, **self._target)


class _Multipart(Upload):
    is_parallel = True

    def __init__(self, system: Any, target: dict[str, str]) -> None:
        self._call, self._target = system.call_s3, dict(target)
        self._receipts: dict[int, dict[str, Any]] = {}
        self._proofs = ["ETag"]

    def begin(self) -> None:
        response = self._call("create_multipart_upload", **self._target)
        self._target["UploadId"] = response["UploadId"]
        if algorithm := response.get("ChecksumAlgorithm"):
            self._proofs.append(f"Checksum{algorithm}")

    def send(self, index: int, part: bytes) -> None:
        response = self._call("upload_part", PartNumber=index + 1, Body=part, **self._target)
        proofs = {key: response[key] for key in self._proofs if key in response}
        self._receipts[index] = {"PartNumber": index + 1, **proofs}

    def commit(self) -> None:
        parts = [self._receipts[index] for index in range(len(self._receipts))]
        self._call("complete_multipart_upload", MultipartUpload={"Parts": parts}, **self._target)

    def abort(self) -> None:
        if "UploadId" in self._target:
            self._call("abort_multipart_upload", **self._target)
