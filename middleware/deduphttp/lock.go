package deduphttp

import (
	"context"
	"encoding/hex"
	"errors"
	"log/slog"
	"net/http"
	"slices"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/middleware/internal/digest"
	"github.com/dedup/dedup/middleware/internal/outcome"
)

// Lock refuses a request with a 409 if the same caller has just sent the same one,
// to the same method and path. By default, requests are the same if their query and
// body are. The prefix names the lock, and keeps it apart from others on that path.
// With [LockKey], the method and the path do not count.
//
// The lock holds for the [Window], and for as long as the handler runs. It is
// released if the handler panics or answers 400 or above, so that a corrected
// form goes through; [KeepLock] and [Discard] change that. [dedup.Fence] works on the handler's context.
func Lock(g *dedup.Guard, caller Caller, prefix string, opts ...LockOption) func(http.Handler) http.Handler {
	require(prefix != "", "the prefix is empty")
	l := &lock{route: newRoute(g, caller), prefix: prefix, keep: isSuccess}
	for _, opt := range opts {
		opt.applyLock(l)
	}
	require(!l.routeOnly || l.fields == nil, "Fields and RouteOnly exclude each other")
	require(l.keyFrom == nil || !l.routeOnly && l.fields == nil, "LockKey goes with neither Fields nor RouteOnly")
	if l.reporter != nil {
		return func(next http.Handler) http.Handler { return l.rehearse(next, l) }
	}
	return func(next http.Handler) http.Handler { return l.protect(next, l.handle) }
}

// A LockOption configures [Lock]. Every [Option] is one.
type LockOption interface{ applyLock(*lock) }

type lockOption func(*lock)

func (o lockOption) applyLock(l *lock) { o(l) }

// Window sets how long duplicates are refused. The default is the Guard's lock TTL,
// which is 2 s unless set. A handler that takes more than a third of the window
// renews the lock, which then outlasts the handler by up to one window.
func Window(d time.Duration) LockOption {
	requirePositive("Window", d)
	return lockOption(func(l *lock) { l.window = dedup.TTL(d) })
}

// Fields makes requests the same if these fields are, whatever else they hold. A
// name is looked up in the JSON or form body and in the query, and "order.id" also
// finds a member of a nested JSON object. A request gets a 400 if one of them is
// missing or ambiguous. One that is in both places must agree, as ?id=7 and {"id":7} do.
//
// It is no defence against abuse: a client can send one value in the query, and another in a body that only the handler can read.
// Nor does it know that two spellings of a value mean the same. For both, see [LockKey].
func Fields(names ...string) LockOption {
	require(len(names) > 0 && !slices.Contains(names, ""), "Fields needs one or more names, and no empty one")
	return lockOption(func(l *lock) { l.fields = union(l.fields, names) })
}

// LockKey makes requests the same if key returns the same for them, whatever else they hold. Have it read the request
// as the handler does, and return the value in one spelling, such as a phone number without its spaces.
// key may read the body. It returns "" for a request that has no valid value, which then gets a 400.
//
// The lock is scoped by the caller and the prefix, and not by the method or the path. So routes with LockKey
// share their locks if they have the same prefix. To add LockKey to a route, or to change it, frees the locks that are held.
func LockKey(key func(*http.Request) string) LockOption {
	require(key != nil, "the function of LockKey is nil")
	return lockOption(func(l *lock) { l.keyFrom = key })
}

// RouteOnly makes all of a caller's requests to one method and path the same.
func RouteOnly() LockOption { return lockOption(func(l *lock) { l.routeOnly = true }) }

// KeepLock decides after which responses the lock holds for its window, in place of the rule by status. It is
// [Keep] for a Lock. A panic and a handler that was cancelled and did not answer release the lock, whatever keep says.
func KeepLock(keep func(status int, header http.Header) bool) LockOption {
	require(keep != nil, "the function of KeepLock is nil")
	return lockOption(func(l *lock) { l.keep = keep })
}

// FailOpen lets requests through while the store is down, duplicates included, and
// reports each to the log and the Guard's observers. Every one of them first waits for
// up to the Guard's timeout. The Guard never cancels a handler under FailOpen, as it would at MaxRun.
func FailOpen() LockOption { return lockOption(func(l *lock) { l.failOpen = true }) }

type lock struct {
	route
	prefix    string
	window    dedup.CallOption
	fields    []string // sorted
	routeOnly bool
	keyFrom   func(*http.Request) string
	failOpen  bool
	keep      func(status int, header http.Header) bool
}

func (l *lock) handle(w http.ResponseWriter, req *request, next http.Handler) error {
	var id sentID
	if l.keyFrom != nil { // which spares other locks a copy of the request
		id = l.idOf(req.copyWith(req.ctx))
	}
	if err := l.prepare(req, id); err != nil {
		return err
	}
	out := &watcher{client: w}
	won, err := l.guard.Acquire(req.ctx, req.claimed, l.window)
	switch {
	case errors.Is(err, dedup.ErrDuplicate):
		return newProblem(ProblemDuplicate)
	case errors.Is(err, dedup.ErrUnavailable) && l.failOpen:
		l.log(req.ctx, slog.LevelWarn, "dedup: let a request through unchecked", req.Request, "error", err)
		l.guard.ReportFailOpen(req.ctx, err)
		l.serve(req.ctx, out, req, next)
		return nil
	case err != nil:
		return err
	}

	held, stop := won.KeepAlive(req.ctx)
	defer stop()
	if l.failOpen { // an outage must not stop running requests either
		var cancel context.CancelFunc
		held, cancel = detach(held)
		defer cancel()
	}
	verdict := outcome.Free // which stands after a panic
	defer func() {
		if verdict == outcome.Keep {
			return
		}
		if err := won.Release(context.WithoutCancel(req.ctx)); err != nil {
			l.log(req.ctx, slog.LevelWarn, "dedup: a failed request stays locked until its window is over", req.Request, "error", err)
		}
	}()
	l.serve(held, out, req, next)
	verdict = l.verdict(out.ending, out.status, w.Header())
	return nil
}

// verdict is the column for Lock in the table of package outcome.
func (l *lock) verdict(ending outcome.Ending, status int, header http.Header) outcome.Verdict {
	if ending.HasResponse() && l.keep(status, header) {
		return outcome.Keep
	}
	return outcome.Free
}

func isSuccess(status int, header http.Header) bool {
	return status < http.StatusBadRequest && !hasFailedGRPCStatus(header)
}

func (l *lock) idOf(r *http.Request) sentID {
	if l.keyFrom == nil {
		return sentID{}
	}
	text := l.keyFrom(r)
	if text == "" {
		return sentID{refusal: problemf(ProblemMissingField, "A field of this request is missing or not valid.")}
	}
	return sentID{text: text}
}

func (*lock) isKeyless(*http.Request, sentID, *lookahead) bool { return false }

// prepare sets the request's key, without asking the store.
func (l *lock) prepare(req *request, id sentID) error {
	if l.keyFrom != nil && digest.IsBodyTaken(req.Request, req.body) {
		return digest.ErrBodyTaken
	}
	if id.refusal != nil {
		return id.refusal
	}
	key, err := l.keyOf(req, id.text)
	if err != nil {
		return err
	}
	req.setKey(call.KindLock, key)
	if req.holdsKeyAlready() {
		return errReentry
	}
	return nil
}

// keyOf is part of the stored format. own is the result of LockKey, or empty.
func (l *lock) keyOf(req *request, own string) (string, error) {
	rule := digest.Rule{Fields: l.fields, Headers: l.headers, MaxBody: l.maxBody}
	switch {
	case l.routeOnly || own != "":
		rule.Scope = digest.NoPayload
	case l.fields != nil:
		rule.Scope = digest.NamedFields
	}
	d, err := digest.Of(req.Request, req.body, rule)
	if err != nil {
		return "", err
	}
	sum := hex.EncodeToString(d.Sum)
	if own == "" {
		return req.key("http-lock", l.prefix, sum)
	}
	// A client chooses the path, as in /{lang}/sms, and must not get a new lock by that.
	return limitedKey("http-lock-key", req.caller, l.prefix, sum, hashOfName(own))
}

func (l *lock) planCheck(req *request, id sentID) (plan, error) {
	if err := l.prepare(req, id); err != nil {
		return plan{}, err
	}
	key := req.claimed
	return plan{order: key, ask: func(ctx context.Context, c *check) error { return l.check(ctx, c, key) }}, nil
}

// check is what handle does with the store, under [ReportOnly].
func (l *lock) check(ctx context.Context, c *check, key string) error {
	won, err := l.guard.Acquire(ctx, c.useKey(call.KindLock, key), l.window)
	switch {
	case errors.Is(err, dedup.ErrDuplicate):
		return newProblem(ProblemDuplicate)
	case errors.Is(err, dedup.ErrUnavailable) && l.failOpen:
		c.wouldRun = true
		return nil
	case err != nil:
		return err
	}
	held, stop := won.KeepAlive(ctx)
	defer stop()
	end := c.holdUntilEnd(held)
	if end.verdict != outcome.Keep {
		_ = won.Release(ctx) // It goes on in the background if it fails.
	}
	return nil
}
