load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:unity.bzl", "unity")

# The format, which runs write. Like the rest of this folder it has no threads, devices or MPI.
cc_library(
    name = "trace_file",
    srcs = unity(
        name = "trace_file",
        srcs = [
            "links.cc",
            "rank_arrows.cc",
            "trace_events.h",
            "trace_file.cc",
        ],
    ),
    hdrs = [
        "links.h",
        "rank_arrows.h",
        "timeline.h",
        "trace_file.h",
    ],
    copts = ["-O1"],
    visibility = [
        "//launcher:__pkg__",
        "//runtime/calibrate:__pkg__",
        "//runtime/observe:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//base",
        "//third_party:json",
    ],
)

cc_library(
    name = "inspect",
    srcs = unity(
        name = "inspect",
        srcs = [
            "analyze.cc",
            "causes.cc",
            "compare.cc",
            "document.cc",
            "export.cc",
            "page.inc",
            "steps.cc",
            "steps.h",
            "text.cc",
            "units.h",
            "verdict.cc",
            "verdict.h",
        ],
    ),
    hdrs = [
        "analyze.h",
        "causes.h",
        "compare.h",
        "document.h",
        "export.h",
        "report.h",
    ],
    # Reading the file takes longer than all of this, so it need only compile quickly.
    copts = ["-Og"],
    visibility = [
        "//launcher:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = [
        ":trace_file",
        "//base",
        "//base:byte_size",
        "//base:nearest",
        "//base:utf8",
        "//third_party:json",
    ],
)

# The page as a string literal, with each INCLUDE line replaced by the file that it names.
genrule(
    name = "page_literal",
    srcs = glob(["page/*"]),
    outs = ["page.inc"],
    cmd = """
        page=$(location page/page.html)
        {
          printf 'R"page('
          while IFS= read -r line; do
            case $$line in
              INCLUDE*) cat "$${page%/*}/$${line#INCLUDE }" ;;
              *) printf '%s\\n' "$$line" ;;
            esac
          done < $$page
          printf ')page"'
        } > $@
    """,
)
