"""A report as JUnit XML."""

from __future__ import annotations

from xml.etree import ElementTree

from conformance_tests.reports.format import Report
from fd_backends.support.safe_output import harmless

_TAGS = {
    "failed": "failure",
    "skipped": "skipped",
    "crashed": "error",
    "hung": "error",
    "not run": "error",
    "unsupported": "skipped",
    "ignored": "failure",
    "wrong": "failure",
}


def to_junit(report: Report) -> str:
    """A report as JUnit XML, for CI systems."""

    def add(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
        # XML cannot hold control characters, even escaped.
        return ElementTree.SubElement(
            parent, tag, {name: harmless(str(value)) for name, value in attributes.items()}
        )

    root = ElementTree.Element("testsuites")
    suite = add(root, "testsuite", name=report.title, time=report.seconds, timestamp=report.created)
    properties = add(suite, "properties")
    for name, value in {
        "device": report.device,
        "emulated": report.emulated,
        **({"partial": "; ".join(report.left_out())} if report.left_out() else {}),
        **{f"feature.{one.name}": one.outcome for one in report.feature_results()},
        **report.limits,
        **report.versions,
    }.items():
        add(properties, "property", name=name, value=value)
    if problem := report.problem or report.cut_short:
        add(
            add(suite, "testcase", classname=report.title, name="start"),
            "error",
            message=problem,
        )
    for feature, reason in report.not_checked().items():  # Few CI systems show properties.
        case = add(suite, "testcase", classname=f"{report.title}.features", name=feature)
        add(case, "skipped", message=f"not checked: {reason}")
    for check in report.checks:
        case = add(
            suite,
            "testcase",
            classname=f"{report.title}.{check.dtype}",
            name=check.name,
            time=check.seconds,
        )
        if check.outcome in _TAGS:
            add(case, _TAGS[check.outcome], message=check.note or check.outcome).text = harmless(
                check.explain()
            )
        if check.error_text():
            add(case, "system-out").text = f"worst error / limit: {check.error_text()}"
    for name, tag in (
        ("tests", "testcase"),
        ("failures", "*/failure"),
        ("errors", "*/error"),
        ("skipped", "*/skipped"),
    ):
        suite.set(name, str(len(suite.findall(tag))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=False) + "\n"
