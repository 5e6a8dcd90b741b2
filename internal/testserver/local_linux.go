package testserver

import (
	"net"
	"os"
	"os/exec"
	"syscall"
)

// dieWithParent ends the server even if the test binary panics or times out.
func dieWithParent(cmd *exec.Cmd) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
}

// killWithChildren leaves nothing that could still write to the server's directory.
func killWithChildren(p *os.Process) error { return syscall.Kill(-p.Pid, syscall.SIGKILL) }

// stopListening frees the port at once. After a mere Close, a child process that
// is just being started can still hold a copy of the socket.
func stopListening(l *net.TCPListener) {
	if raw, err := l.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = syscall.Shutdown(int(fd), syscall.SHUT_RD) })
	}
	_ = l.Close()
}
