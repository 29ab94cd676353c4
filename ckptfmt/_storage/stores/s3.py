"""S3, by its own calls. s3fs's file object commits a partial upload when it is collected."""

import errno
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import aiohttp
from botocore.exceptions import BotoCoreError
from fsspec.asyn import sync

from ckptfmt._model.blob import CHUNK, Bytes, allocate
from ckptfmt._model.errors import UsageError
from ckptfmt._storage.files import OpenFile, name_of, replaced_while_open
from ckptfmt._storage.stores.base import FileInfo
from ckptfmt._storage.stores.exclusive import must_be_new, taken
from ckptfmt._storage.stores.failures import reporting
from ckptfmt._storage.stores.ranges import RangedFile
from ckptfmt._storage.stores.remote import (
    Entry,
    RemoteStore,
    info_from,
    part_size,
    path_in_system,
    require_file,
)
from ckptfmt._storage.threads import for_each

# A live writer sends a part every few seconds.
_IDLE_WHEN_ABANDONED = timedelta(hours=1)


class S3Store(RemoteStore):
    """A bucket. Reads are pinned to an ETag, and a large file is sent in parts, in parallel."""

    can_share = True
    guards_content = True

    def share(self, source: str, info: FileInfo, path: str) -> None:
        """Have the server copy an object. S3 has no links."""
        if source == path and self.stat(path) == info:
            return
        with reporting("copy", source):
            origin = self._locate(source)
            entry = self._system.info(path_in_system(source))
            if info_from(entry) != info:
                raise replaced_while_open()
            self._system.call_s3(
                "copy_object",
                CopySource=origin,
                CopySourceIfMatch=entry["ETag"],
                **self._locate(path),
            )

    def _locate(self, url: str) -> dict[str, str]:
        """Return the arguments that name an object in a request."""
        bucket, key, version = self._system.split_path(path_in_system(url))
        target = {"Bucket": bucket, "Key": key}
        if version:
            target["VersionId"] = version
        return target

    def _stat(self, url: str) -> FileInfo:
        try:
            return info_from(self._system.info(path_in_system(url)))
        except PermissionError:
            if self._hides_absence(url):
                raise FileNotFoundError(url) from None
            raise

    def _hides_absence(self, url: str) -> bool:
        """Return whether the credentials are good, but may not list.

        S3 then answers 403 for a key that isn't there, and only a listing's error tells why.
        """
        target = self._locate(url)
        try:
            self._system.call_s3(
                "list_objects_v2", Bucket=target["Bucket"], Prefix=f"{target['Key']}/", MaxKeys=1
            )
        except PermissionError as error:
            if _error_code(error) == "AccessDenied":
                return True
            raise
        return False

    def _entries(self, url: str) -> Iterator[Entry]:
        # Not `ls`: if there are none, it goes on to list the parent, which may be a whole bucket.
        target = self._locate(url)
        bucket, key = target["Bucket"], target["Key"]
        request = {"Bucket": bucket, "Prefix": f"{key}/" if key else "", "Delimiter": "/"}
        while True:
            page = self._system.call_s3("list_objects_v2", **request, **self._system.req_kw)
            for folder in page.get("CommonPrefixes", []):
                yield {"name": f"{bucket}/{folder['Prefix']}", "type": "directory"}
            for file in page.get("Contents", []):
                yield {
                    **file,
                    "name": f"{bucket}/{file['Key']}",
                    "type": "file",
                    "size": file["Size"],
                }
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def _open(self, url: str) -> OpenFile:
        entry = self._system.info(path_in_system(url))
        size, tag = require_file(info_from(entry)).size, entry.get("ETag")
        target = self._locate(url)
        if tag:
            target["IfMatch"] = tag

        def fetch(start: int, end: int) -> Bytes:
            span = f"{start}-{end - 1}"
            try:
                response = self._system.call_s3("get_object", Range=f"bytes={span}", **target)
            except OSError as error:
                if _error_code(error) in ("PreconditionFailed", "412", "InvalidRange"):
                    raise replaced_while_open() from error
                raise
            # Not every server heeds If-Match, or Range.
            sent = response.get("ContentRange", f"bytes 0-{size - 1}/{size}")
            if tag and response.get("ETag", tag) != tag:
                refusal = replaced_while_open()
            elif sent != f"bytes {span}/{size}":
                refusal = OSError(errno.EIO, f"the server did not send the bytes {span}")
            else:
                data: Bytes = sync(self._system.loop, _read_body, response["Body"], end - start)
                return data
            self._system.loop.call_soon_threadsafe(response["Body"].close)
            raise refusal

        return RangedFile(url, size, fetch)

    def _remove(self, url: str) -> None:
        self._system.rm_file(path_in_system(url))

    def _remove_folder(self, url: str) -> None:
        # Some servers keep an empty folder, as an object whose key ends in a slash.
        target = self._locate(url)
        if target["Key"] and not self.list(url) and not self._system.isfile(path_in_system(url)):
            self._system.call_s3("delete_object", Bucket=target["Bucket"], Key=f"{target['Key']}/")

    def _upload(self, url: str, size: int, parts: Iterator[bytes]) -> None:
        with reporting("write", url):
            target = self._locate(url)
        if not target["Key"] or "VersionId" in target:
            message = "an output needs a bucket and a key, and no version"
            raise UsageError(message, path=name_of(url))
        if size <= part_size(size):
            self._commit(url, "put_object", Body=b"".join(parts), **target)
            return
        self._upload_in_parts(url, target, parts)
        with suppress(Exception):  # It takes rights that a save does not need.
            self._abort_idle_uploads(target)

    def _upload_in_parts(self, url: str, target: dict[str, str], parts: Iterator[bytes]) -> None:
        begun = self._write(url, "create_multipart_upload", **target)
        upload = {**target, "UploadId": begun["UploadId"]}
        proofs = ["ETag"]
        if algorithm := begun.get("ChecksumAlgorithm"):
            proofs.append(f"Checksum{algorithm}")
        receipts: dict[int, dict[str, Any]] = {}

        def send(numbered: tuple[int, bytes]) -> None:
            number, part = numbered
            response = self._write(url, "upload_part", PartNumber=number, Body=part, **upload)
            receipts[number] = {key: response[key] for key in proofs if key in response}

        with self._aborting(url, upload):
            for_each(send, enumerate(parts, 1))
            sent = [{"PartNumber": number, **receipts[number]} for number in sorted(receipts)]
            parts_sent = {"Parts": sent}
            self._commit(url, "complete_multipart_upload", MultipartUpload=parts_sent, **upload)

    def _commit(self, url: str, method: str, **arguments: Any) -> None:
        """Send the request that makes an object appear."""
        with reporting("write", url):
            if must_be_new(url):
                try:
                    self._system.call_s3(method, IfNoneMatch="*", **arguments)
                    return
                except OSError as error:
                    if _error_code(error) in ("PreconditionFailed", "ConditionalRequestConflict"):
                        raise taken(url) from None
                    if _error_code(error) != "NotImplemented":  # Not every server has conditions.
                        raise
                self._check_free(url)
            self._system.call_s3(method, **arguments)

    def _write(self, url: str, method: str, **arguments: Any) -> Any:
        with reporting("write", url):
            return self._system.call_s3(method, **arguments)

    def _abort(self, upload: Mapping[str, str]) -> None:
        self._system.call_s3("abort_multipart_upload", **upload)

    def _abort_idle_uploads(self, target: dict[str, str]) -> None:
        """Delete the parts that writers on other machines left of the object just replaced."""
        call, cutoff = self._system.call_s3, datetime.now(UTC) - _IDLE_WHEN_ABANDONED
        listed = call("list_multipart_uploads", Bucket=target["Bucket"], Prefix=target["Key"])
        for unfinished in listed.get("Uploads", []):
            if unfinished["Key"] != target["Key"]:
                continue
            upload = {**target, "UploadId": unfinished["UploadId"]}
            times = list(self._part_times(upload))
            if "Initiated" in unfinished:
                times.append(unfinished["Initiated"])
            if times and max(times) < cutoff:
                self._abort(upload)

    def _part_times(self, upload: Mapping[str, str]) -> Iterator[datetime]:
        marker = 0
        while True:
            page = self._system.call_s3("list_parts", PartNumberMarker=marker, **upload)
            yield from (part["LastModified"] for part in page.get("Parts", []))
            if not page.get("IsTruncated"):
                return
            marker = page["NextPartNumberMarker"]


async def _read_body(body: Any, size: int) -> Bytes:
    """Return a response's bytes, or none if the line drops, so that they are asked for again."""
    # Filled piece by piece, since joining the pieces at the end would take twice the memory.
    buffer, filled = allocate(size), 0
    try:
        while piece := await body.read(CHUNK):
            buffer[filled : filled + len(piece)] = piece
            filled += len(piece)
        return buffer[:filled]
    except (aiohttp.ClientError, BotoCoreError, TimeoutError):
        return b""
    finally:
        body.close()


def _error_code(error: OSError) -> str | None:
    """Return S3's name for an error that s3fs has translated."""
    response = getattr(error.__cause__, "response", None) or {}
    code: str | None = response.get("Error", {}).get("Code")
    return code
