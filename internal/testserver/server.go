package testserver

import (
	"testing"
)

// A program says how to run one server, in a working directory of its own.
type program struct {
	argv     []string
	files    map[string]string // by name in the working directory
	debian   string            // the package that provides it
	requires []string          // files that it needs besides argv[0]
}

// A runner is a program that has been set up somewhere.
type runner interface {
	start() error
	signal(name string) error
	kill() error
	log() string
}

// A Server is one running server. Its data survives Kill and Start.
type Server struct {
	Addr string // where clients reach it

	t      testing.TB
	runner runner
	ready  func() error
}

func launch(t testing.TB, p program, addr string, ready func() error) *Server {
	t.Helper()
	s := &Server{Addr: addr, t: t, runner: newRunner(t, p), ready: ready}
	t.Cleanup(func() {
		if t.Failed() {
			log := s.runner.log()
			t.Logf("end of the log of %s at %s:\n%s", p.argv[0], addr, log[max(0, len(log)-3000):])
		}
	})
	s.Start()
	return s
}

func newRunner(t testing.TB, p program) runner {
	t.Helper()
	if missing := p.missingHere(); missing != "" {
		Missing(t, missing+" (Debian package "+p.debian+")")
	}
	return newLocalRunner(t, p)
}

// Start runs the server after a Kill. It does not wait for it.
func (s *Server) Start() { s.t.Helper(); must(s.t, s.runner.start()) }

// AwaitReady waits until the server answers.
func (s *Server) AwaitReady() { s.t.Helper(); Eventually(s.t, "the server at "+s.Addr, s.ready) }

// Kill ends the server with SIGKILL.
func (s *Server) Kill() { s.t.Helper(); must(s.t, s.runner.kill()) }

// Freeze stops the server with SIGSTOP. Its connections stay open.
func (s *Server) Freeze() { s.t.Helper(); must(s.t, s.runner.signal("STOP")) }

// Thaw undoes Freeze.
func (s *Server) Thaw() { s.t.Helper(); must(s.t, s.runner.signal("CONT")) }
