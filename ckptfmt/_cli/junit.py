"""Validation reports as JUnit XML, which CI systems display."""

import codecs
import os
from collections import defaultdict
from collections.abc import Sequence
from xml.etree import ElementTree

from ckptfmt._checks.validate import ValidationReport
from ckptfmt._cli.terminal import safe
from ckptfmt._files.text_outputs import check_not_a_checkpoint, head_of
from ckptfmt._model.errors import RefusedError
from ckptfmt._storage.files import name_of, path_of
from ckptfmt._storage.output import WriteOptions, writing
from ckptfmt._storage.source import accessing
from ckptfmt._storage.stores import store_for


def check_destination(path: str) -> None:
    """Refuse to replace anything but an earlier report: `--junit *` takes the first input."""
    check_not_a_checkpoint(path, "a JUnit report")
    head = head_of(path).removeprefix(codecs.BOM_UTF8).lstrip()
    if head and not head.startswith(b"<") and not path.lower().endswith(".xml"):
        raise RefusedError(
            "this is no XML file, and is not replaced by a JUnit report; choose another name",
            path=name_of(path),
        )


def write(reports: Sequence[ValidationReport], path: str, *, strict: bool) -> None:
    """Write a suite for each file, into a folder that is made if need be."""
    root = ElementTree.Element("testsuites", name="ckptfmt validate")
    root.extend([_suite(report, strict=strict) for report in reports])
    for element in (*root, root):
        element.set("tests", str(len(list(element.iter("testcase")))))
        element.set("failures", str(len(list(element.iter("failure")))))
        element.set("errors", "0")
    ElementTree.indent(root)
    if folder := os.path.dirname(path_of(path) or ""):
        with accessing(name_of(path), "make the folder"):
            store_for(folder).make_folders(folder)
    with writing(path, WriteOptions(fsync=False)) as output:
        output.write([ElementTree.tostring(root, "utf-8", xml_declaration=True)])


def _suite(report: ValidationReport, *, strict: bool) -> ElementTree.Element:
    """Return a suite with a case for each kind of finding, or else with one that passes."""
    name = safe(report.path)
    messages_by_kind = defaultdict(list)
    for finding in report.findings:
        messages_by_kind[finding.id, finding.severity].append(safe(finding.message))
    if not messages_by_kind:
        messages_by_kind["valid", "note"] = []
    suite = ElementTree.Element("testsuite", name=name)
    for (id, severity), messages in messages_by_kind.items():
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=id)
        if severity == "error" or (strict and severity == "warning"):
            detail = ElementTree.SubElement(case, "failure", type=id, message=messages[0])
        else:
            detail = ElementTree.SubElement(case, "system-out")
        detail.text = "\n".join(messages)
    return suite
