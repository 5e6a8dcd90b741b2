//go:build unix

package main

import (
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// A supervisor is a second copy of this program, and the command's parent. A dedup that gets
// SIGKILL cannot stop the command's family, and its key passes on when the lease is over. The
// supervisor sees their socket close, and kills the family. It has a session of its own, so
// that it survives a kill of dedup's process group.
//
// dedup sends the command's arguments. The supervisor answers with a startReport, and later
// with the command's wait status.
type supervisor struct {
	process *os.Process
	socket  *os.File
	reports *gob.Decoder
	gone    chan struct{}
}

type startReport struct {
	PID      int
	ExitCode int // with Error, if the command could not be started
	Error    string
}

// supervisorName and the socket's number are the supervisor's whole command line, so that
// `pkill -KILL -f` misses it, whether that names dedup or the command.
const supervisorName = "job-supervisor"

var errSupervisorGone = errors.New("the command's supervisor was killed")

func startSupervisor() (*supervisor, error) {
	ends, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err != nil {
		return nil, fmt.Errorf("cannot start the command's supervisor: %w", err)
	}
	// The supervisor inherits its end under the same number. As one of ExtraFiles, it would
	// replace a file that dedup has inherited for the command.
	syscall.CloseOnExec(ends[0])
	defer syscall.Close(ends[1])
	socket := os.NewFile(uintptr(ends[0]), "supervisor")

	cmd := newCommand([]string{ownProgram(), strconv.Itoa(ends[1])})
	cmd.Args[0] = supervisorName
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: !hasTerminal()}
	if err := cmd.Start(); err != nil {
		return nil, errors.Join(fmt.Errorf("cannot start the command's supervisor: %w", err), socket.Close())
	}
	s := &supervisor{cmd.Process, socket, gob.NewDecoder(socket), make(chan struct{})}
	go func() {
		_ = cmd.Wait() // it ends only when it is killed
		close(s.gone)
		collectChildren(func(int, syscall.WaitStatus) {}) // the orphans that it has left to dedup
	}()
	return s, nil
}

// ownProgram prefers the name that still leads to this program after an upgrade has replaced its file.
func ownProgram() string {
	const inProc = "/proc/self/exe"
	if _, err := os.Stat(inProc); err == nil {
		return inProc
	}
	if path, err := os.Executable(); err == nil {
		return path
	}
	return os.Args[0]
}

func hasTerminal() bool {
	terminal, err := os.Open("/dev/tty")
	if err == nil {
		_ = terminal.Close()
	}
	return err == nil
}

func (s *supervisor) startCommand(argv []string) (pid int, err error) {
	_ = gob.NewEncoder(s.socket).Encode(argv) // if this fails, so does the answer
	var report startReport
	if err := s.reports.Decode(&report); err != nil {
		return 0, errSupervisorGone
	}
	if report.ExitCode != 0 {
		return 0, exitError{report.ExitCode, errors.New(report.Error)}
	}
	return report.PID, nil
}

func (s *supervisor) awaitCommand() (status syscall.WaitStatus, err error) {
	if err := s.reports.Decode(&status); err != nil {
		<-s.gone // by then its children have a new parent
		return 0, stoppedError(exitOther, errSupervisorGone)
	}
	return status, nil
}

// is reports false once the supervisor has ended, since its id may then be another's.
func (s *supervisor) is(pid int) bool {
	return pid == s.process.Pid && s.process.Signal(syscall.Signal(0)) == nil
}

// dismiss ends the supervisor before it could see the socket close.
func (s *supervisor) dismiss() {
	if s == nil {
		return
	}
	_ = s.process.Kill() // fails only if it has ended
	<-s.gone
	_ = s.socket.Close()
}

// superviseIfAsked does not return in a process that was started as a supervisor.
func superviseIfAsked() {
	if len(os.Args) != 2 || os.Args[0] != supervisorName {
		return
	}
	if socket, err := strconv.Atoi(os.Args[1]); err == nil {
		syscall.CloseOnExec(socket)
		supervise(os.NewFile(uintptr(socket), "dedup"))
	}
	os.Exit(exitOther)
}

// supervise returns when dedup has died, or the command could not be started.
func supervise(socket *os.File) {
	notify(make(chan os.Signal, 1), forwarded) // they are for dedup to act on
	runtime.LockOSThread()                     // on Linux, the command is killed when the thread that started it ends
	adoptOrphans()
	var argv []string
	if err := gob.NewDecoder(socket).Decode(&argv); err != nil {
		return
	}

	// The command gets a process group of its own. Under a terminal it stays in dedup's, or it could not
	// prompt, and Ctrl+Z would miss it. There the supervisor can leave the session only after the start.
	cmd := newCommand(argv)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: !hasTerminal()}
	dieWithParent(cmd.SysProcAttr)
	err := cmd.Start()
	_, _ = unix.Setsid() // fails if it has a session already

	// A report fails only if dedup has died, which the read below finds too.
	reports := gob.NewEncoder(socket)
	if err != nil {
		_ = reports.Encode(startReport{ExitCode: startFailureCode(err), Error: err.Error()})
		return
	}
	head := cmd.Process.Pid
	family := newFamily(head, func(parent, _ int) bool { return parent == os.Getpid() })
	family.daemons = stopDaemons
	_ = reports.Encode(startReport{PID: head})
	go collectChildren(func(pid int, status syscall.WaitStatus) {
		if pid == head {
			_ = reports.Encode(status)
		}
	})

	_, _ = io.Copy(io.Discard, socket)
	killAll(family.signalAll) // with no grace, since nobody knows how much of the lease is left
}

// collectChildren waits for each child, until there is none. A child that has ended is a
// zombie until then, which looks alive to dedup and to the command.
func collectChildren(onEnd func(pid int, status syscall.WaitStatus)) {
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, 0, nil)
		if err == nil {
			onEnd(pid, status)
		} else if !errors.Is(err, syscall.EINTR) {
			return
		}
	}
}
