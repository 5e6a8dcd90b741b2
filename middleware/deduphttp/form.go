package deduphttp

import (
	"context"
	"encoding/json"
	"errors"
	"html/template"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/middleware/internal/digest"
)

// A token goes in this header or in this form field.
const (
	TokenHeader = "Dedup-Token"
	TokenField  = "dedup_token"
)

// A Form issues one-time tokens, and lets each through once. A token is good only
// for the caller that it was issued to, and for Forms of the same name.
type Form struct {
	route
	name string
	ttl  dedup.CallOption
}

// NewForm returns the Form with a name such as "checkout".
func NewForm(g *dedup.Guard, caller Caller, name string, opts ...FormOption) *Form {
	require(name != "", "the name of the form is empty")
	f := &Form{route: newRoute(g, caller), name: name}
	for _, opt := range opts {
		opt.applyForm(f)
	}
	require(f.headers == nil, "CompareHeaders does not go with a Form, which compares nothing")
	require(f.reporter == nil, "ReportOnly does not go with a Form, whose pages need real tokens")
	return f
}

// A FormOption configures a [Form]. Every [Option] is one.
type FormOption interface{ applyForm(*Form) }

type formOption func(*Form)

func (o formOption) applyForm(f *Form) { o(f) }

// TokenTTL sets how long people have to fill in the form. The default is the
// Guard's token TTL, which is 5 min unless set.
func TokenTTL(d time.Duration) FormOption {
	requirePositive("TokenTTL", d)
	return formOption(func(f *Form) { f.ttl = dedup.TTL(d) })
}

// Protect is the middleware. It spends the request's token before next runs, and
// answers 409 if that was used, or 400 if it is missing or invalid.
//
// If next fails, the token is spent all the same. So a response of 400 or above
// carries the next token in its [TokenHeader]. A handler that shows the form
// again calls [Form.HiddenInput].
func (f *Form) Protect(next http.Handler) http.Handler { return f.protect(next, f.handle) }

// IssueToken is a handler for scripts. It answers with a new token, in the
// [TokenHeader] and as {"token": "..."}, and forbids caching.
func (f *Form) IssueToken(w http.ResponseWriter, r *http.Request) {
	token, err := f.issue(r)
	if err != nil {
		f.refuse(w, r, err)
		return
	}
	w.Header().Set(TokenHeader, token)
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(map[string]string{"token": token}) // fails only if the client has gone
}

// HiddenInput returns an input with a new token, for a form that is rendered on the
// server. Call it before anything is written to w. Its error is a *[Problem].
//
// It sets Cache-Control to "private, no-cache". Do not change that to no-store:
// the Back button would then fetch a new token, and the form could be sent again.
func (f *Form) HiddenInput(w http.ResponseWriter, r *http.Request) (template.HTML, error) {
	token, err := f.issue(r)
	if err != nil {
		return "", f.explain(r, err)
	}
	w.Header().Set("Cache-Control", "private, no-cache")
	return template.HTML(`<input type="hidden" name="` + TokenField + `" value="` + token + `">`), nil
}

func (f *Form) issue(r *http.Request) (string, error) {
	caller, err := f.identify(r)
	if err != nil {
		return "", err
	}
	origin := &call.Origin{Route: r.Pattern}
	return f.guard.Issue(origin.Under(r.Context()), f.subject(caller), f.ttl)
}

// subject is part of the stored format.
func (f *Form) subject(caller string) string { return dedup.Key("http-form", caller, f.name) }

func (f *Form) handle(w http.ResponseWriter, req *request, next http.Handler) error {
	token, err := tokenOf(req)
	if err != nil {
		return err
	}
	subject := f.subject(req.caller)
	req.setKey(call.KindToken, dedup.Key(subject, token))
	if req.holdsKeyAlready() {
		return errReentry
	}
	err = f.guard.Consume(req.ctx, subject, token)
	switch {
	case errors.Is(err, dedup.ErrDuplicate):
		return newProblem(ProblemUsedToken)
	case errors.Is(err, dedup.ErrInvalidToken):
		return newProblem(ProblemInvalidToken)
	case errors.Is(err, dedup.ErrUnknownOutcome):
		p := problemOf(err)
		p.Detail = "The request was not processed, but its token may be spent. Load the form again."
		return p
	case err != nil:
		return err
	}

	// The token is spent however the handler ends, so a Form has no verdict to give.
	out := &watcher{client: w}
	out.beforeHeader = func() {
		if out.showsFailure() {
			f.handOutNext(w.Header(), req)
		}
	}
	f.serve(req.ctx, out, req, next)
	return nil
}

// handOutNext gives a failed request a new token, so that its client can send the form again.
func (f *Form) handOutNext(header http.Header, req *request) {
	token, err := f.guard.Issue(context.WithoutCancel(req.ctx), f.subject(req.caller), f.ttl)
	if err != nil {
		f.log(req.ctx, slog.LevelWarn, "dedup: a failed request goes without its next token", req.Request, "error", err)
		return
	}
	header.Set(TokenHeader, token)
	if header.Get("Cache-Control") == "" { // HiddenInput's value must stay, for the Back button
		header.Set("Cache-Control", "no-store")
	}
}

// tokenOf prefers the header, so a script can send a new token with an old form.
func tokenOf(req *request) (string, error) {
	tokens := distinct(req.Header.Values(TokenHeader))
	if len(tokens) == 0 {
		inForm, err := digest.FormValues(req.Request, req.body, TokenField)
		if err != nil {
			return "", err
		}
		tokens = distinct(inForm)
	}
	switch len(tokens) {
	case 0:
		return "", newProblem(ProblemMissingToken)
	case 1:
		return tokens[0], nil
	}
	return "", problemf(ProblemInvalidToken, "The request has %d different tokens, and must have one.", len(tokens))
}

func distinct(values []string) (tokens []string) {
	for _, value := range values {
		if token := strings.TrimSpace(value); token != "" {
			tokens = append(tokens, token)
		}
	}
	slices.Sort(tokens)
	return slices.Compact(tokens)
}
