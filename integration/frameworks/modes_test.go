package frameworks

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/deduphttp"
)

func TestALockHoldsAfterASuccessOnly(t *testing.T) {
	onEach(t, all, func(t *testing.T, f framework) {
		for _, o := range outcomes {
			t.Run(o.name, func(t *testing.T) {
				c := f.start(t, &app{modes: []mode{lock()}, handle: o.handle})
				c.post().want(t, o.status)
				if second := c.post(); o.kept && o.status < 400 {
					second.wantRefusal(t, deduphttp.ProblemDuplicate, http.StatusConflict)
				} else {
					second.want(t, o.status)
				}
			})
		}
	})
}

func TestATokenIsSpentAndAFailureBringsTheNext(t *testing.T) {
	onEach(t, all, func(t *testing.T, f framework) {
		for _, o := range outcomes {
			t.Run(o.name, func(t *testing.T) {
				c := f.start(t, &app{modes: []mode{form()}, handle: o.handle})
				r := c.withToken()
				first := c.send(r).want(t, o.status)
				c.send(r).wantRefusal(t, deduphttp.ProblemUsedToken, http.StatusConflict)
				if next := c.send(tokenFrom(first)); o.kept && o.status < 400 {
					next.wantRefusal(t, deduphttp.ProblemMissingToken, http.StatusBadRequest)
				} else {
					next.want(t, o.status)
				}
			})
		}
	})
}

func TestAHiddenInputIsGoodForItsCallerOnce(t *testing.T) {
	onEach(t, all, func(t *testing.T, f framework) {
		c := f.start(t, &app{modes: []mode{form()}, handle: func(c call) error {
			if item := c.FormValue("item"); item != "" {
				return c.JSON(http.StatusCreated, item)
			}
			input, err := c.HiddenInput()
			if p, ok := errors.AsType[*deduphttp.Problem](err); ok {
				return failure(p.Status)
			}
			return c.Stream(string(input))
		}})
		c.send(request{method: http.MethodGet, header: header{"X-User": ""}}).want(t, http.StatusUnauthorized)
		page := c.send(request{method: http.MethodGet})
		token := regexp.MustCompile(`name="dedup_token" value="(.+)"`).FindStringSubmatch(page.body)
		if token == nil || page.header.Get("Cache-Control") != "private, no-cache" {
			t.Fatalf("the page is %v", page)
		}
		submitAs := func(user string) answer {
			return c.send(request{body: "item=tea&dedup_token=" + token[1], header: header{"Content-Type": typeForm, "X-User": user}})
		}
		submitAs("bob").wantRefusal(t, deduphttp.ProblemInvalidToken, http.StatusBadRequest)
		submitAs("ann").wantBody(t, `"tea"`)
		submitAs("ann").wantRefusal(t, deduphttp.ProblemUsedToken, http.StatusConflict)
	})
}

func TestAWebhookIsHandledUntilItGetsA2xx(t *testing.T) {
	onEach(t, all, func(t *testing.T, f framework) {
		for _, o := range outcomes {
			t.Run(o.name, func(t *testing.T) {
				a := &app{modes: []mode{webhook(call.User)}, handle: o.handle}
				c := f.start(t, a)
				first := c.send(request{body: `{"attempt":1}`}).want(t, o.status)
				second := c.send(request{body: `{"attempt":2}`})
				second.wantSame(t, "the second answer", first, perRequest...)
				if second.isReplay() != (o.kept && o.status < 300) {
					t.Errorf("the second answer is %v", second)
				}
			})
		}
	})
}

func TestAWebhooksIDMayReadTheBody(t *testing.T) {
	readers := map[string]func(call) string{"raw": call.Body, "form": func(c call) string { return c.FormValue("id") }}
	onEach(t, all, func(t *testing.T, f framework) {
		for name, read := range readers {
			t.Run(name, func(t *testing.T) {
				a := &app{modes: []mode{webhook(read)}, handle: func(c call) error { return c.JSON(http.StatusOK, c.Body()) }}
				c := f.start(t, a)
				for _, body := range []string{"id=1", "id=2", "id=1"} {
					c.send(request{body: body, header: header{"Content-Type": typeForm}}).wantBody(t, `"`+body+`"`)
				}
				c.post().wantRefusal(t, deduphttp.ProblemMissingKey, http.StatusBadRequest)
				a.wantRuns(t, 2)
			})
		}
	})
}

func TestARefusalStopsTheChain(t *testing.T) {
	onEach(t, all, func(t *testing.T, f framework) {
		a := &app{modes: []mode{idempotency(deduphttp.MaxBody(8), deduphttp.Message("no key", deduphttp.ProblemMissingKey))}, handle: created}
		c := f.start(t, a)
		c.send(request{header: header{"X-User": ""}}).wantRefusal(t, deduphttp.ProblemUnknownCaller, http.StatusUnauthorized)
		c.send(request{body: "too large"}).wantRefusal(t, deduphttp.ProblemBodyTooLarge, http.StatusRequestEntityTooLarge)
		c.send(request{body: "too large", chunked: true}).wantRefusal(t, deduphttp.ProblemBodyTooLarge, http.StatusRequestEntityTooLarge)
		if got := c.send(request{header: header{"Idempotency-Key": ""}}); !strings.Contains(got.body, "no key") || got.header.Get("X-Request-Id") != "4" {
			t.Errorf("without a key, the answer is %v", got)
		}
		a.wantRuns(t, 0)
		if n := a.rendered.Load(); n != 0 {
			t.Errorf("%d refusals were rendered as errors", n)
		}
	})
}

func TestAnInnerRefusalIsNotStoredWhateverItsStatus(t *testing.T) {
	asSuccess := deduphttp.OnRefusal(func(w http.ResponseWriter, _ *http.Request, _ *deduphttp.Problem) { w.WriteHeader(http.StatusOK) })
	onEach(t, all, func(t *testing.T, f framework) {
		a := &app{modes: []mode{idempotency(), lock(asSuccess)}, handle: created}
		c := f.start(t, a)
		c.post().want(t, http.StatusCreated)
		for range 2 {
			got := c.send(request{header: header{"Idempotency-Key": "another"}}).want(t, http.StatusOK)
			if got.isReplay() || got.header.Get("Dedup-Refusal") != string(deduphttp.ProblemDuplicate) {
				t.Errorf("the answer is %v", got)
			}
		}
		a.wantRuns(t, 1)
	})
}

func TestAKeyBelongsToACallerAMethodAndAPath(t *testing.T) {
	onEach(t, all, func(t *testing.T, f framework) {
		a := &app{modes: []mode{idempotency()}, handle: created}
		c := f.start(t, a)
		for _, r := range []request{{}, {header: header{"X-User": "bob"}}, {method: http.MethodPut}, {path: "/refunds"}} {
			if first, second := c.send(r), c.send(r); first.isReplay() || !second.isReplay() {
				t.Errorf("%v got %v, and then %v", r, first, second)
			}
		}
		// The keys are deduphttp's, so a service can change its framework.
		if p, err := deduphttp.Peek(t.Context(), a.guard, "ann", http.MethodPost, "/orders", "k"); err != nil || p.Status != dedup.StatusDone {
			t.Errorf("Peek gave %v, %v", p, err)
		}
	})
}

func TestRequestsThatNeedNoKeyPassThrough(t *testing.T) {
	onEach(t, all, func(t *testing.T, f framework) {
		a := &app{modes: []mode{idempotency(deduphttp.OptionalKey())}, handle: created}
		c := f.start(t, a)
		for range 2 {
			c.send(request{method: http.MethodGet, header: header{"X-User": ""}}).want(t, http.StatusCreated)
			c.send(request{header: header{"Idempotency-Key": ""}}).want(t, http.StatusCreated)
		}
		a.wantRuns(t, 4)
	})
}

func TestARequestWithoutAKeyIsAsWithoutAMode(t *testing.T) {
	inHeader := deduphttp.KeyFrom(func(r *http.Request) string { return r.Header.Get("Request-Key") })
	onEach(t, all, func(t *testing.T, f framework) {
		for _, o := range outcomes {
			t.Run(o.name, func(t *testing.T) {
				r := request{body: receipt, header: header{"X-User": ""}}
				handle := func(c call) error {
					c.SetHeader("X-Body", c.Body())
					return o.handle(c)
				}
				a := &app{modes: []mode{idempotency(deduphttp.OptionalKey(), inHeader, deduphttp.MaxBody(8))}, handle: handle}
				f.start(t, a).send(r).wantSame(t, "the answer", f.start(t, &app{handle: handle}).send(r))
			})
		}
	})
}

func TestTheLogHasTheRoutesPattern(t *testing.T) {
	onEach(t, []framework{ginFramework, echo4Framework, echo5Framework, fiberFramework}, func(t *testing.T, f framework) {
		patterns := make(chan string, 1)
		note := deduphttp.OnRefusal(func(_ http.ResponseWriter, r *http.Request, _ *deduphttp.Problem) { patterns <- r.Pattern })
		f.start(t, &app{modes: []mode{idempotency(note)}}).send(request{path: "/s3cret", header: header{"X-User": ""}})
		// Fiber knows only the route of the middleware itself.
		if pattern := <-patterns; pattern != "/:name" && (f.name != "Fiber" || pattern != "/") {
			t.Errorf("the pattern is %q", pattern)
		}
	})
}

func TestARetryResumesTheSteps(t *testing.T) {
	onEach(t, all, func(t *testing.T, f framework) {
		a := &app{modes: []mode{idempotency(deduphttp.Resumable())}}
		a.handle = func(c call) error {
			charge, err := dedup.Step(c.Context(), "charge", func(_ context.Context, step dedup.StepInfo) (string, error) {
				return fmt.Sprint("run ", a.runs.Load(), " with ", step.Key), nil
			})
			key, keyErr := dedup.StepKey(c.Context(), "charge")
			_, fenceErr := dedup.Fence(c.Context())
			if err := errors.Join(err, keyErr, fenceErr); err != nil {
				return err
			}
			if a.runs.Load() == 1 {
				return failure(http.StatusBadGateway)
			}
			return c.JSON(http.StatusCreated, strings.Replace(charge, key, "its key", 1))
		}
		c := f.start(t, a)
		c.post().want(t, http.StatusBadGateway)
		c.post().wantBody(t, `"run 1 with its key"`)
	})
}

// The handler's context has ended by then, and an error handler may need one that has not.
func TestOuterCodeGetsItsOwnContextBack(t *testing.T) {
	onEach(t, adapted, func(t *testing.T, f framework) {
		for _, handle := range []handler{func(call) error { return errors.New("no database") }, func(call) error { panic("bug") }} {
			ended := make(chan error, 1)
			a := &app{modes: []mode{idempotency()}, handle: handle, onError: func(c call) { ended <- c.Context().Err() }}
			f.start(t, a).post()
			if err := <-ended; err != nil {
				t.Errorf("the error handler's context has ended: %v", err)
			}
		}
	})
}
