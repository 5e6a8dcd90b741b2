package deduphttp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/middleware/internal/outcome"
)

// A Caller says who sent a request, such as the id of the signed-in user. That
// goes into every key, so nobody can block, spend or replay another's request.
// Take it from what you have authenticated. If it is empty, the request gets a 401.
type Caller func(*http.Request) string

// Everyone is the [Caller] for a route on which all clients share one scope.
// Any client can then block or replay another's request, so a replay has no cookies.
func Everyone(*http.Request) string { return everyone }

// everyone is part of the stored format.
const everyone = "urn:dedup:everyone"

// A route is what the modes have in common.
type route struct {
	guard     *dedup.Guard
	caller    Caller
	maxBody   int64
	headers   []string // that count in the comparison; canonical and sorted
	messages  map[ProblemType]string
	onRefusal func(http.ResponseWriter, *http.Request, *Problem)
	logger    *slog.Logger

	reporter *reporter // nil unless the route has ReportOnly
}

const defaultMaxBody = 1 << 20

func newRoute(g *dedup.Guard, caller Caller) route {
	require(g != nil, "the Guard is nil")
	require(caller != nil, "the Caller is nil; to share one scope among all clients, pass Everyone")
	return route{guard: g, caller: caller, maxBody: defaultMaxBody, messages: map[ProblemType]string{}}
}

func require(ok bool, format string, args ...any) {
	if !ok {
		panic("deduphttp: " + fmt.Sprintf(format, args...))
	}
}

// errReentry is for a request that meets its own key again, as when a router is asked to route it a second time.
// A request is no duplicate of itself.
var errReentry = errors.New("deduphttp: an outer mode holds this request's key")

// protect returns a handler that passes safe methods to next. It reads any other request in full, and gives it to mode.
//
// mode returns nil once it has answered, by running next or with a replay. An error means that next has not run:
// after errReentry the request passes through, and any other error becomes a refusal.
func (rt *route) protect(next http.Handler, mode func(http.ResponseWriter, *request, http.Handler) error) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if outcome.IsSafe(r.Method) {
			next.ServeHTTP(w, r)
			return
		}
		req, err := rt.admit(w, r)
		if err != nil {
			rt.turnAway(w, r, problemOf(err))
			return
		}
		defer req.close()
		err = mode(w, req, next)
		switch {
		case errors.Is(err, errReentry):
			next.ServeHTTP(w, req.copyWith(r.Context()))
		case err != nil:
			rt.turnAway(w, req.copyWith(r.Context()), rt.problemWith(req, err))
		case !req.hasRun:
			rt.observe(r, dedup.Event{Outcome: dedup.OutcomeReplayed})
		}
	})
}

// turnAway refuses a request whose handler has not run.
func (rt *route) turnAway(w http.ResponseWriter, r *http.Request, p *Problem) {
	rt.observe(r, dedup.Event{Outcome: dedup.OutcomeRefused, Reason: p.Type.name(), Err: p.Err})
	rt.refuse(w, r, p)
}

// observe tells the Guard's observers what the mode does with a request. Each request has one such event.
func (rt *route) observe(r *http.Request, event dedup.Event) {
	event.Op = dedup.OpRequest
	event.Route = r.Pattern
	rt.guard.Observe(r.Context(), event)
}

// problemWith returns the refusal for err, with the stored key of req if req has a key by now.
func (rt *route) problemWith(req *request, err error) *Problem {
	p := problemOf(err)
	if req.claimed != "" && req.kind != call.KindToken {
		p.StoredKey = call.StoredKey(rt.guard.Settings().Namespace, req.kind, req.claimed)
	}
	return p
}

func (rt *route) identify(r *http.Request) (string, error) {
	caller := rt.caller(r)
	if caller == "" {
		return "", newProblem(ProblemUnknownCaller)
	}
	return caller, nil
}

// explain logs a refusal, and returns what to tell the client.
func (rt *route) explain(r *http.Request, err error) *Problem {
	p := problemOf(err)
	level := slog.LevelDebug
	attrs := []any{"type", string(p.Type)}
	if p.StoredKey != "" {
		attrs = append(attrs, "key", p.StoredKey)
	}
	if p.Err != nil {
		level = slog.LevelError
		attrs = append([]any{"error", p.Err}, attrs...)
	}
	rt.log(r.Context(), level, "dedup: refused a request", r, attrs...)
	if message, ok := rt.messages[p.Type]; ok {
		p.Detail = message
	}
	return p
}

func (rt *route) refuse(w http.ResponseWriter, r *http.Request, err error) {
	p := rt.explain(r, err)
	markRefusal(outcome.Of(r), w.Header(), p.Type)
	w.Header().Set("Cache-Control", "no-store")
	if rt.onRefusal != nil {
		p.addChallenge(w.Header())
		rt.onRefusal(w, r, p)
		return
	}
	p.ServeHTTP(w, r)
}

// markRefusal tells the outer modes and the client that the response is a refusal. o is nil if no mode has admitted the request.
func markRefusal(o *outcome.Outcome, header http.Header, t ProblemType) {
	o.Refuse(string(t))
	header.Set(refusalHeader, string(t))
}

// log names the route by its pattern, since a path such as /reset/<token> may hold a secret.
func (rt *route) log(ctx context.Context, level slog.Level, message string, r *http.Request, attrs ...any) {
	about := []any{"method", r.Method}
	if r.Pattern != "" {
		about = append(about, "route", r.Pattern)
	}
	cmp.Or(rt.logger, slog.Default()).Log(ctx, level, message, append(about, attrs...)...)
}
