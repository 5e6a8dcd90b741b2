//go:build unix

package main

import (
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup/internal/cmdtest"
)

func TestEveryDurationFlagTakesDays(t *testing.T) {
	t.Parallel()
	const day = 24 * time.Hour
	var run, check cli
	_, err := newParser(&run).Parse(strings.Fields("run --key k --retention 7d --max-run 1d12h --wait 1.5d --grace=2d -- true"))
	must(t, err)
	if r := run.Run; r.Retention != 7*day || *r.MaxRun != day*3/2 || r.Wait != day*3/2 || *r.Grace != 2*day {
		t.Errorf("got %v, %v, %v, %v", r.Retention, r.MaxRun, r.Wait, r.Grace)
	}
	_, err = newParser(&check).Parse(strings.Fields("check --slack 1d"))
	if err != nil || check.Check.Slack != day {
		t.Errorf("got %v, %v", check.Check.Slack, err)
	}
	cmdtest.Start(t, testStore, strings.Fields("run --key k --retention 213504d -- true")...).Want(64, "", `--retention: "213504d" is not a duration`)
}

func TestVersion(t *testing.T) {
	t.Parallel()
	if code, out := cmdtest.Start(t, "", "--version").Finish(); code != 0 || !regexp.MustCompile(`^dedup (v\S+|\(devel\)) go1\S+\n$`).MatchString(out) {
		t.Errorf("%d, %q", code, out)
	}
	cmdtest.Start(t, testStore, "run", "--key=k", "--retention=1h", "--", "sh", "-c", `echo "$0"`, "--version").Want(0, "--version\n", "")
}
