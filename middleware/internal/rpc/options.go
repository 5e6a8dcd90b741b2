package rpc

import (
	"log/slog"
	"time"

	"google.golang.org/genproto/googleapis/rpc/code"

	"github.com/dedup/dedup"
)

// An Option configures a [Server]. The adapters' options of the same names say what each does.
// Those that check an argument are methods of a [Framework], so that a panic names the package that the user has called.
type Option func(*Server)

// AnyHost compares no hosts.
func AnyHost(s *Server) { s.anyHost = true }

// OptionalKey lets a call without a key through.
func OptionalKey(s *Server) { s.optionalKey = true }

// Resumable lets the handler use steps.
func Resumable(s *Server) { s.resumable = dedup.Resumable() }

// OwnKeys says that [Call.Keys] does not look in the framework's KeyPlace.
func OwnKeys(s *Server) { s.hasOwnKeys = true }

// Methods protects only these.
func (f *Framework) Methods(fullNames []string) Option {
	f.Require(len(fullNames) > 0, "Methods needs one or more names")
	for _, name := range fullNames {
		// A mistyped name would leave its method unprotected.
		f.Require(mayBeUnary(name), `this program has no unary method %q; a name has the form "/package.Service/Method"`, name)
	}
	return func(s *Server) { s.methods = append(s.methods, fullNames...) }
}

// FinalCodes takes the errors with these codes as final. It is no method only because each framework has its own type of code.
func FinalCodes[C ~uint32](f *Framework, final []C) Option {
	var codes []code.Code
	for _, c := range final {
		f.Require(c > 0 && c <= C(code.Code_UNAUTHENTICATED), "%v is not the code of an error", c)
		codes = append(codes, code.Code(c))
	}
	return func(s *Server) { s.finalCodes = append(s.finalCodes, codes...) }
}

// Wait makes a duplicate wait for the first response.
func (f *Framework) Wait(d time.Duration) Option {
	f.Require(d >= 0, "Wait is %v, and must not be negative", d)
	return func(s *Server) { s.wait = dedup.Wait(d) }
}

// RetryAfter sets the delay for a duplicate of a call in flight.
func (f *Framework) RetryAfter(d time.Duration) Option {
	f.Require(d > 0, "RetryAfter is %v, and must be positive", d)
	return func(s *Server) { s.retryAfter = d }
}

// Retention sets how long a response is kept.
func (f *Framework) Retention(d time.Duration) Option {
	f.Require(d > 0, "Retention is %v, and must be positive", d)
	return func(s *Server) { s.retention = dedup.Retention(d) }
}

// Logger sets where refusals go.
func (f *Framework) Logger(logger *slog.Logger) Option {
	f.Require(logger != nil, "the Logger is nil")
	return func(s *Server) { s.logger = logger }
}
