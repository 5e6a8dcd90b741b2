package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/dedup/dedup/internal/cmdtest"
	"github.com/dedup/dedup/internal/storetest"
)

// job prints its id, and outlives SIGTERM. It ends by itself, in case a test fails.
const job = `sh -c 'trap "" TERM; echo $$; exec sleep 60'`

// awaitProcess reads an id from the program's output, and returns that process.
func awaitProcess(p *cmdtest.Program) *os.Process {
	p.T.Helper()
	line, err := p.Out.ReadString('\n')
	must(p.T, err)
	pid, err := strconv.Atoi(strings.TrimSpace(line))
	must(p.T, err)
	process, err := os.FindProcess(pid)
	must(p.T, err)
	p.T.Cleanup(func() { _ = process.Kill() }) // fails if it has ended, as most have
	return process
}

// isRunning takes a zombie for ended, since a container may have nobody to collect it.
func isRunning(process *os.Process) bool {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", process.Pid))
	return err == nil && !strings.Contains(string(stat), ") Z ")
}

// wantExit waits for the program alone, and not for others that hold its output.
func wantExit(p *cmdtest.Program, code int) {
	p.T.Helper()
	_ = p.Wait() // the code tells
	if got := p.ProcessState.ExitCode(); got != code {
		p.T.Errorf("dedup ended with %d, want %d: %s", got, code, &p.Log)
	}
}

func TestRunStopsTheWholeFamily(t *testing.T) {
	t.Parallel()
	for where, adjust := range map[string]func(*testing.T) func(*exec.Cmd){
		"as under cron":    func(*testing.T) func(*exec.Cmd) { return func(*exec.Cmd) {} },
		"under a terminal": cmdtest.UnderTerminal,
	} {
		run := func(t *testing.T, script string, flags ...string) *cmdtest.Program {
			return cmdtest.StartWith(t, adjust(t), testStore, slices.Concat([]string{"run", "--key=k", "--retention=1h", "--grace=100ms"}, flags,
				[]string{"--", "sh", "-c", script})...)
		}
		wantEnded := func(t *testing.T, job *os.Process) {
			if isRunning(job) {
				t.Error("the key is free, and the job runs on")
			}
		}
		t.Run("a job in a group of its own, on a signal, "+where, func(t *testing.T) {
			p := run(t, "timeout 60 "+job+"; echo next")
			job := awaitProcess(p)
			must(t, p.Process.Signal(syscall.SIGTERM))
			wantExit(p, 143)
			wantEnded(t, job)
		})
		t.Run("a job in a group of its own, at max-run, "+where, func(t *testing.T) {
			t.Parallel()
			p := run(t, "timeout 60 "+job+"; echo next", "--max-run=3s")
			job := awaitProcess(p)
			wantExit(p, 124)
			wantEnded(t, job)
		})
		t.Run("a job that is awaited in a session of its own, "+where, func(t *testing.T) {
			p := run(t, "setsid -w "+job+"; echo next")
			job := awaitProcess(p)
			must(t, p.Process.Signal(syscall.SIGTERM))
			wantExit(p, 143)
			wantEnded(t, job)
		})
		t.Run("a job in a group of its own, whose script waits for it, "+where, func(t *testing.T) {
			p := run(t, "trap : TERM; timeout 60 sh -c 'echo $$; exec sleep 20'; exit $?")
			awaitProcess(p)
			must(t, p.Process.Signal(syscall.SIGTERM))
			wantExit(p, 143)
		})
		t.Run("but not with SIGUSR1 or SIGUSR2, of which timeout would die, "+where, func(t *testing.T) {
			p := run(t, `trap : USR1 USR2; timeout 60 sh -c 'echo $$; exec sleep 2'; exit $?`)
			awaitProcess(p)
			must(t, errors.Join(p.Process.Signal(syscall.SIGUSR1), p.Process.Signal(syscall.SIGUSR2)))
			wantExit(p, 0)
		})
		t.Run("a job whose parent ended long before, "+where, func(t *testing.T) {
			p := run(t, "(timeout 60 "+job+" &); read line; exit 3")
			job := awaitProcess(p)
			must(t, p.In.Close())
			wantExit(p, 3)
			wantEnded(t, job)
		})
		t.Run("a command that leaves dedup's group, "+where, func(t *testing.T) {
			p := run(t, "exec timeout 60 sh -c 'echo $$; exec sleep 60'")
			job := awaitProcess(p)
			must(t, p.Process.Signal(syscall.SIGHUP))
			wantExit(p, 129)
			wantEnded(t, job)
		})
		t.Run("a daemon of a command that is killed, "+where, func(t *testing.T) {
			p := run(t, "(setsid "+job+" 2>&- &); read line; kill -KILL $$")
			job := awaitProcess(p)
			must(t, p.In.Close())
			wantExit(p, 137)
			wantEnded(t, job)
		})
		t.Run("but no daemon in a session of its own, "+where, func(t *testing.T) {
			p := run(t, "(setsid "+job+" 2>&- &); read line; exit 3")
			job := awaitProcess(p)
			must(t, p.In.Close())
			wantExit(p, 3)
			if !isRunning(job) {
				t.Error("the daemon was stopped")
			}
		})
		t.Run("nor one that never collects a child which was stopped, "+where, func(t *testing.T) {
			p := run(t, "( (sleep 60 & exec setsid "+job+") 2>&- &); read line; exit 3")
			job := awaitProcess(p)
			must(t, p.In.Close())
			wantExit(p, 3)
			if !isRunning(job) {
				t.Error("dedup has stopped the daemon, or waited for its end")
			}
		})
		t.Run("and nothing after a success, "+where, func(t *testing.T) {
			p := run(t, "(timeout 60 "+job+" 2>&- &); read line; exit 0")
			job := awaitProcess(p)
			must(t, p.In.Close())
			wantExit(p, 0)
			if !isRunning(job) {
				t.Error("the job was stopped")
			}
		})
	}
}

// A command that is no group's leader, as under a terminal, can begin a session itself.
func TestRunStopsACommandInASessionOfItsOwn(t *testing.T) {
	t.Parallel()
	p := cmdtest.StartWith(t, cmdtest.UnderTerminal(t), testStore, "run", "--key=k", "--retention=1h", "--grace=100ms", "--",
		"setsid", "sh", "-c", "timeout 60 "+job+"; echo next")
	job := awaitProcess(p)
	must(t, p.Process.Signal(syscall.SIGTERM))
	wantExit(p, 143)
	if isRunning(job) {
		t.Error("the key is free, and the job runs on")
	}
}

// A shell that execs dedup leaves it its own children, as in `dedup run ... > >(logger)`.
func TestRunSparesProcessesThatAreNotTheCommands(t *testing.T) {
	t.Parallel()
	// The first stranger is dedup's child. The second loses its parent while the command runs.
	const shell = job + ` 2>&- & mkfifo "$FIFO"; (read line <"$FIFO"; ` + job + ` 2>&- &) & read line; exec "$@"`
	p := cmdtest.StartWith(t, func(cmd *exec.Cmd) {
		cmd.Path, cmd.Args = "/bin/sh", append([]string{"sh", "-c", shell, "sh"}, cmd.Args...)
		cmd.Env = append(cmd.Env, "FIFO="+t.TempDir()+"/fifo")
	}, testStore, "run", "--key=k", "--retention=1h", "--grace=100ms", "--",
		"sh", "-c", `echo >"$FIFO"; read line; timeout 60 `+job+"; echo next")

	child := awaitProcess(p)
	fmt.Fprintln(p.In)
	orphan := awaitProcess(p)
	fmt.Fprintln(p.In)
	own := awaitProcess(p)
	must(t, p.Process.Signal(syscall.SIGHUP))
	wantExit(p, 129)
	if !isRunning(child) || !isRunning(orphan) || isRunning(own) {
		t.Errorf("running: the child %v, the orphan %v, the command's job %v", isRunning(child), isRunning(orphan), isRunning(own))
	}
}

func TestFamilyIsSignalledParentsFirst(t *testing.T) {
	const generations = 8
	const script = `echo $$; if [ "$1" -gt 1 ]; then sh -c "$0" "$0" $(($1 - 1)); else read line; fi; :`
	head := exec.Command("sh", "-c", script, script, fmt.Sprint(generations))
	in, inErr := head.StdinPipe()
	out, outErr := head.StdoutPipe()
	must(t, errors.Join(inErr, outErr, head.Start()))
	want := make([]int, generations)
	for i := range want {
		must(t, storetest.ErrOf(fmt.Fscanln(out, &want[i])))
	}
	f := newFamily(head.Process.Pid, func(int, int) bool { return false })
	if f.grow(); !slices.Equal(f.parentsFirst(), want) {
		t.Errorf("the order is %v, want %v", f.parentsFirst(), want)
	}
	must(t, errors.Join(in.Close(), head.Wait()))
}

// Without pidfd, a handle reaches whichever process has the id now. This one stands for that:
// it leads to a running process, which started later than the member did.
func TestFamilySparesALaterProcessWithAMembersID(t *testing.T) {
	head, stranger := exec.Command("true"), exec.CommandContext(t.Context(), "sleep", "60")
	must(t, errors.Join(head.Run(), stranger.Start()))
	pid := stranger.Process.Pid
	if startOf(pid) <= startOf(1) {
		t.Fatalf("its start time is %d, and that of init %d", startOf(pid), startOf(1))
	}
	f := newFamily(head.Process.Pid, func(int, int) bool { return false })
	f.members[pid] = member{stranger.Process, startOf(pid) - 1}
	f.signalAll(syscall.SIGKILL)
	_ = stranger.Process.Signal(syscall.SIGTERM) // the status tells
	_ = stranger.Wait()
	if status := shellStatus(stranger.ProcessState.Sys().(syscall.WaitStatus)); status != 143 {
		t.Errorf("the stranger ended with %v, and not by the test's SIGTERM", status)
	}
}

// With this variable, the test binary ends its first thread, on which init runs, and leaves the others.
const withoutFirstThread = "DEDUP_TEST_WITHOUT_FIRST_THREAD"

func init() {
	if os.Getenv(withoutFirstThread) != "" {
		_, _, _ = syscall.Syscall(syscall.SYS_EXIT, 0, 0, 0)
	}
}

func TestAProcessWithoutItsFirstThreadIsNotGone(t *testing.T) {
	t.Parallel()
	cmd := exec.Command(os.Args[0])
	cmd.Env = append(os.Environ(), withoutFirstThread+"=1")
	must(t, cmd.Start())
	t.Cleanup(func() {
		must(t, cmd.Process.Kill())
		_ = cmd.Wait() // it was killed
	})
	awaitTrue(t, "it has the state of a zombie", func() bool { return !isRunning(cmd.Process) })
	if startOf(cmd.Process.Pid) == unknownStart {
		t.Error("it would not be stopped")
	}
}

// A script that waits for a daemon to go, with kill -0, would wait for ever on a zombie.
func TestRunCollectsTheOrphansThatItAdopts(t *testing.T) {
	t.Parallel()
	p := cmdtest.StartScript(t, testStore, "k", "echo $PPID; ("+job+" &); read line; exit 3")
	supervisor, orphan := awaitProcess(p), awaitProcess(p)
	awaitTrue(t, "the supervisor adopts the orphan", func() bool {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", orphan.Pid))
		return err == nil && strings.Fields(string(stat))[3] == strconv.Itoa(supervisor.Pid)
	})
	must(t, orphan.Kill())
	awaitTrue(t, "the supervisor collects the orphan", func() bool {
		return errors.Is(storetest.ErrOf(os.Stat(fmt.Sprint("/proc/", orphan.Pid))), os.ErrNotExist)
	})
	must(t, p.In.Close())
	wantExit(p, 3)
}

func awaitTrue(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for end := time.Now().Add(30 * time.Second); !condition(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(end) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}
