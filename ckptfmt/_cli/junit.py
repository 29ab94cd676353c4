"""Validation reports as JUnit XML, which CI systems display."""

from collections import defaultdict
from collections.abc import Sequence
from xml.etree import ElementTree

from ckptfmt import ValidationReport
from ckptfmt._model.errors import printable
from ckptfmt._storage.output import WriteOptions, writing


def write(reports: Sequence[ValidationReport], path: str, *, strict: bool) -> None:
    """A suite for each file, with a case for each kind of finding, or else one that passes."""
    root = ElementTree.Element("testsuites", name="ckptfmt validate")
    for report in reports:
        name = printable(report.path)
        suite = ElementTree.SubElement(root, "testsuite", name=name)
        kinds = defaultdict(list)
        for finding in report.findings:
            kinds[finding.id, finding.severity].append(printable(finding.message))
        for (id, severity), messages in (kinds or {("valid", "note"): []}).items():
            case = ElementTree.SubElement(suite, "testcase", classname=name, name=id)
            if severity == "error" or (strict and severity == "warning"):
                detail = ElementTree.SubElement(case, "failure", type=id, message=messages[0])
            else:
                detail = ElementTree.SubElement(case, "system-out")
            detail.text = "\n".join(messages)
    for element in (*root, root):
        element.set("tests", str(len(list(element.iter("testcase")))))
        element.set("failures", str(len(list(element.iter("failure")))))
        element.set("errors", "0")
    ElementTree.indent(root)
    with writing(path, WriteOptions(fsync=False)) as output:
        output.main_file().write_at(0, ElementTree.tostring(root, "utf-8", xml_declaration=True))
