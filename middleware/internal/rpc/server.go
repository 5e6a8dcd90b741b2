package rpc

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"google.golang.org/genproto/googleapis/rpc/code"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/middleware/internal/hostname"
	"github.com/dedup/dedup/middleware/internal/idemkey"
)

// Everyone is the caller of methods on which all clients share one scope. It is part of the stored format.
const Everyone = "urn:dedup:everyone"

// A Server is a server's interceptor, without its framework.
type Server struct {
	framework *Framework
	guard     *dedup.Guard
	caller    func(context.Context) string

	methods         []string
	typos           sync.Map // from a full method that is not among methods to the result of findTypo
	anyHost         bool
	hasOwnKeys      bool
	optionalKey     bool
	wait, retention dedup.CallOption
	resumable       dedup.CallOption
	finalCodes      []code.Code
	retryAfter      time.Duration
	logger          *slog.Logger
}

// NewServer panics on a wrong argument.
func NewServer(f *Framework, g *dedup.Guard, caller func(context.Context) string, opts []Option) *Server {
	f.Require(g != nil, "the Guard is nil")
	f.Require(caller != nil, "the Caller is nil; to share one scope among all clients, pass Everyone")
	s := &Server{framework: f, guard: g, caller: caller, retryAfter: time.Second}
	for _, opt := range opts {
		opt(s)
	}
	f.Require(!s.isResumable() || !s.optionalKey,
		"Resumable does not go with OptionalKey: a call without a key has nowhere to keep its steps")
	return s
}

func (s *Server) isResumable() bool { return s.resumable == dedup.Resumable() }

// Serve runs, replays or refuses a call, and returns the error for its client. c has the response.
func (s *Server) Serve(ctx context.Context, req Request, c Call) error {
	claim, err := s.admit(ctx, req, c)
	switch {
	case errors.Is(err, errUnprotected):
		return c.Pass()
	case errors.Is(err, errKeyless):
		s.observe(ctx, req.Method, dedup.Event{Outcome: dedup.OutcomeKeyless})
		return c.Pass()
	case err != nil: // every refusal that does not ask the Guard comes by here
		return s.refuse(ctx, req.Method, c, claim.key, err)
	}

	origin := &call.Origin{Route: req.Method}
	ctx = origin.Under(ctx)
	a := &attempt{server: s, method: req.Method, call: c, isShared: claim.caller == Everyone}
	// The client cannot cancel the handler, since its retry is to find the result.
	result, err := dedup.Do(context.WithoutCancel(ctx), s.guard, claim.key, a.run, dedup.Fingerprint(claim.fingerprint),
		call.NewHost(s.hostOf(c)), call.NewPrivate(), call.NewDetail(statusEncoder{s.framework}), s.wait, s.retention, s.resumable)
	switch {
	case a.began: // the client gets what the handler gave, whatever became of the key
		return s.framework.withFinalStatus(a.err)
	case isFinalError(err): // an earlier call's
		s.observe(ctx, req.Method, dedup.Event{Outcome: dedup.OutcomeReplayed})
		c.ReplayFailure(storedMetadataOf(err))
		return s.framework.withFinalStatus(err)
	case err == nil:
		err = replay(c, result.Value)
	}
	if err != nil {
		return s.refuse(ctx, req.Method, c, claim.key, err)
	}
	s.observe(ctx, req.Method, dedup.Event{Outcome: dedup.OutcomeReplayed})
	return nil
}

// observe tells the Guard's observers what becomes of a call to a protected method. Each call has one such event.
func (s *Server) observe(ctx context.Context, method string, event dedup.Event) {
	event.Op = dedup.OpRequest
	event.Route = method
	s.guard.Observe(ctx, event)
}

// A claim is what a call asks of the Guard.
type claim struct {
	caller, key string
	fingerprint []byte
}

var (
	errUnprotected = errors.New("dedup: the method is not protected")
	errKeyless     = errors.New("dedup: the call has no key, and needs none")
)

// admit makes all checks that need no store. Its error is errUnprotected, errKeyless, or the reason to refuse the call.
// With an error, the claim has a key if the checks got that far.
func (s *Server) admit(ctx context.Context, req Request, c Call) (claim, error) {
	if !s.protects(req) {
		if err := s.checkMethods(req); err != nil {
			return claim{}, err
		}
		return claim{}, errUnprotected
	}
	id, err := idemkey.Parse(c.Keys()...)
	isMissing := errors.Is(err, idemkey.ErrMissing)
	switch {
	case isMissing && s.optionalKey:
		return claim{}, errKeyless
	case isMissing:
		return claim{}, s.missingKey()
	case err != nil:
		return claim{}, invalidKey(err)
	}
	caller := s.caller(ctx)
	if caller == "" {
		return claim{}, errUnknownCaller
	}
	fingerprint, err := fingerprintOf(req.Message)
	return claim{caller, keyOf(caller, req.Method, id), fingerprint}, err
}

// keyOf is part of the stored format.
func keyOf(caller, fullMethod, id string) string { return dedup.Key("grpc", caller, fullMethod, id) }

// hostOf returns "" for a call that may be the retry of one to any host.
func (s *Server) hostOf(c Call) string {
	if s.anyHost {
		return ""
	}
	return hostname.Of(c.Authority())
}

func replay(c Call, data []byte) error {
	stored, err := decodeResponse(data)
	if err != nil {
		return err
	}
	return c.Replay(stored)
}
