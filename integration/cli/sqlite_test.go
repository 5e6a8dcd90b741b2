//go:build unix

package cli_test

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/cmdtest"
	"github.com/dedup/dedup/internal/storetest"
)

func TestCheckOnSQLite(t *testing.T) {
	t.Parallel()
	p := cmdtest.Start(t, storetest.SQLiteURL(t)+"?timeout=1m", "check")
	if code, out := p.Finish(); code != 0 || !strings.HasSuffix(out, "sqlite: 34 passed, 0 failed\n") {
		t.Errorf("%d, %s, %s", code, out, &p.Log)
	}
}

// A mistyped path would make every key look absent, and a store made by root would lock the service out.
func TestALookAtSQLiteMakesNoStore(t *testing.T) {
	t.Parallel()
	folder := t.TempDir() + "/typo"
	url := storetest.SQLiteAt(folder + "/dedup.db")
	for _, args := range [][]string{{"inspect", "--key=k"}, {"forget", "--key=k"}, {"list"}, {"cancel", "--task=t", "--key=k"}} {
		cmdtest.Start(t, url, args...).Want(64, "", "dedup.db does not exist")
	}
	if _, err := os.Stat(folder); err == nil {
		t.Error("the folder was made")
	}
	// At the start of a move, the records are all in the previous store.
	previous := storetest.SQLiteURL(t)
	cmdtest.StartScript(t, previous+"?timeout=1m", "k", "true").Want(0, "", "")
	cmdtest.Start(t, url+"?timeout=1m&previous="+previous, "inspect", "--key=k").Want(0, "done\n", "")
}

func TestRunNeedsNoServer(t *testing.T) {
	t.Parallel()
	newURL := func(t *testing.T) string { return storetest.SQLiteAt(t.TempDir()+"/new/dedup.db") + "?timeout=1m" }

	t.Run("runs until it has succeeded", func(t *testing.T) {
		url := newURL(t)
		cmdtest.StartScript(t, url, "k", "exit 3").Want(3, "", "")
		cmdtest.StartScript(t, url, "k", "echo ran").Want(0, "ran\n", "")
		cmdtest.StartScript(t, url, "k", "echo ran").Want(0, "", "")
		cmdtest.Start(t, url, "inspect", "--key", "k").Want(0, "done\n", "")
	})
	t.Run("runs one of the jobs that start together", func(t *testing.T) {
		url := newURL(t)
		var jobs []*cmdtest.Program
		for range 6 {
			jobs = append(jobs, cmdtest.StartScript(t, url, "k", "echo ran", "--wait=1m"))
		}
		var printed string
		for _, job := range jobs {
			code, out := job.Finish()
			if code != 0 {
				t.Errorf("%d, %s", code, &job.Log)
			}
			printed += out
		}
		if printed != "ran\n" {
			t.Errorf("the jobs printed %q", printed)
		}
	})
	t.Run("stops a job that was paused beyond its lease", func(t *testing.T) {
		url := newURL(t) + "&lease=2s"
		paused := cmdtest.StartScript(t, url, "k", "echo; read line").AwaitLine()
		// A pause in the middle of a renewal would block the successor, so the test then tries another moment.
		testserver.Eventually(t, "a pause outside a write", func() error {
			must(t, paused.Process.Signal(syscall.SIGSTOP))
			probe := cmdtest.Start(t, strings.Replace(url, "timeout=1m", "timeout=1s", 1), "inspect", "--key", "k")
			err := probe.Wait()
			if err != nil {
				must(t, paused.Process.Signal(syscall.SIGCONT))
			}
			return err
		})
		cmdtest.StartScript(t, strings.Replace(url, "lease=2s", "lease=1m", 1), "k", "echo ran", "--wait=1m").Want(0, "ran\n", "")
		must(t, paused.Process.Signal(syscall.SIGCONT))
		paused.Want(124, "", "lease lost")
	})
	t.Run("runs nothing on a bad path", func(t *testing.T) {
		notes := t.TempDir() + "/notes.txt"
		must(t, os.WriteFile(notes, []byte("milk\n"), 0o644))
		cmdtest.StartScript(t, storetest.SQLiteAt(notes), "k", "echo ran").Want(64, "", "notes.txt is not a SQLite database")
		cmdtest.StartScript(t, "sqlite://dedup.db", "k", "echo ran").Want(64, "", "the path is relative")
	})
}
