package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/internal/cmdtest"
	"github.com/dedup/dedup/internal/storetest"
)

func asUnderCron(*exec.Cmd) {}

func startJob(t *testing.T, adjust func(*exec.Cmd), script string, flags ...string) *cmdtest.Program {
	t.Helper()
	run := []string{"run", "--key=k", "--retention=1h", "--grace=100ms"}
	return cmdtest.StartWith(t, adjust, testStore, slices.Concat(run, flags, []string{"--", "sh", "-c", script})...)
}

// startLargeFamily returns the command's parent, and a descendant of each kind: a child, one in a
// group of its own, one in a session of its own, an orphan and a daemon.
func startLargeFamily(t *testing.T, adjust func(*exec.Cmd)) (p *cmdtest.Program, parent *os.Process, jobs []*os.Process) {
	t.Helper()
	// The terminal hangs up when dedup dies, which would end some of them by itself.
	job := strings.Replace(job, "TERM", "TERM HUP", 1)
	p = startJob(t, adjust, fmt.Sprintf("echo $PPID; %[1]s & timeout 60 %[1]s & setsid -w %[1]s & (%[1]s &); (setsid %[1]s &); wait", job))
	parent = awaitProcess(p)
	for range 5 {
		jobs = append(jobs, awaitProcess(p))
	}
	awaitTrue(t, "the command's parent leads a session", func() bool {
		session, _ := unix.Getsid(parent.Pid)
		return session == parent.Pid
	})
	return p, parent, jobs
}

func TestNothingOutlivesAKill(t *testing.T) {
	t.Parallel()
	for where, adjust := range map[string]func(*testing.T) func(*exec.Cmd){
		"as under cron":    func(*testing.T) func(*exec.Cmd) { return asUnderCron },
		"under a terminal": cmdtest.UnderTerminal,
	} {
		for whom, sign := range map[string]int{"dedup": 1, "dedup's process group": -1} {
			t.Run("of "+whom+", "+where, func(t *testing.T) {
				t.Parallel()
				p, parent, jobs := startLargeFamily(t, adjust(t))
				must(t, syscall.Kill(sign*p.Process.Pid, syscall.SIGKILL))
				awaitTrue(t, "the supervisor has ended", func() bool { return !isRunning(parent) })
				if slices.ContainsFunc(jobs, isRunning) {
					t.Error("a job runs on")
				}
				wantExit(p, -1)
			})
		}
		t.Run("of the supervisor, "+where, func(t *testing.T) {
			t.Parallel()
			p, parent, jobs := startLargeFamily(t, adjust(t))
			must(t, parent.Kill())
			wantExit(p, 70)
			if slices.ContainsFunc(jobs, isRunning) {
				t.Error("the key is free, and a job runs on")
			}
		})
	}
}

func TestTheCommandDoesNotOutliveAKillOfBoth(t *testing.T) {
	t.Parallel()
	p := startJob(t, asUnderCron, "echo $PPID; exec "+job)
	supervisor, command := awaitProcess(p), awaitProcess(p)
	must(t, p.Process.Signal(syscall.SIGSTOP)) // so that neither can act on the other's end
	must(t, supervisor.Kill())
	must(t, p.Process.Kill())
	awaitTrue(t, "the command has ended", func() bool { return !isRunning(command) })
	wantExit(p, -1)
}

// Whoever kills dedup or the job by name must not hit the supervisor too.
func TestSupervisorIsNamedAfterNeitherDedupNorTheJob(t *testing.T) {
	t.Parallel()
	code, names := startJob(t, asUnderCron, "cat /proc/$PPID/comm /proc/$PPID/cmdline").Finish()
	if code != 0 || names == "" || strings.Contains(names, "dedup") || strings.Contains(names, "cat") {
		t.Errorf("%d, %q", code, names)
	}
}

// A script may hand more than three streams to its job, as with `3>file` or `<(program)`.
func TestCommandInheritsOpenFilesAndNoOthers(t *testing.T) {
	t.Parallel()
	name := t.TempDir() + "/file"
	must(t, os.WriteFile(name, []byte("third\n"), 0o600))
	file, err := os.Open(name)
	must(t, err)
	defer file.Close()
	withFile := func(cmd *exec.Cmd) { cmd.ExtraFiles = []*os.File{file} }
	startJob(t, withFile, "cat <&3; ! ls -l /proc/$$/fd | grep socket").Want(0, "third\n", "")
}

// Where no shell could resume it, as under `ssh -t`, the system ignores Ctrl+Z. It would not if the
// command had a parent in the same session and in another process group.
func TestCtrlZDoesNotSuspendAJobThatNobodyCouldResume(t *testing.T) {
	t.Parallel()
	keyboard, attach := cmdtest.OpenTerminal(t)
	p := startJob(t, attach, "trap 'echo' USR1; echo; read line; read line </dev/tty").AwaitLine()
	must(t, p.Process.Signal(syscall.SIGUSR1)) // which dedup passes on only when the start is complete
	must(t, p.AwaitLine().In.Close())
	must(t, storetest.ErrOf(keyboard.WriteString("\x1a\n")))
	p.Want(0, "", "")
}

// stalledStore says when a record begins, and never ends it.
type stalledStore struct{ backend.Store }

func (stalledStore) Swap(ctx context.Context, _ string, _, _ []byte, _ time.Duration) ([]byte, error) {
	fmt.Println("recording")
	<-ctx.Done()
	return nil, ctx.Err()
}

func init() {
	backend.Register("stalled", func(context.Context, *backend.URL) (backend.Store, error) {
		return stalledStore{memory.New(memory.Options{})}, nil
	})
}

// Until a success is recorded, a kill of dedup leads to another run.
func TestNothingOutlivesAKillDuringTheRecord(t *testing.T) {
	t.Parallel()
	p := startJob(t, asUnderCron, "("+job+" &); read line", "--url=stalled://?lease=1h&timeout=1m")
	orphan := awaitProcess(p)
	fmt.Fprintln(p.In)
	must(t, p.AwaitLine().Process.Kill())
	awaitTrue(t, "the orphan has ended", func() bool { return !isRunning(orphan) })
	wantExit(p, -1)
}
