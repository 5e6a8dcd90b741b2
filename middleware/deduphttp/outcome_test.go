package deduphttp_test

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/deduphttp"
)

func unlessFlagged(status int, header http.Header) bool {
	return status != http.StatusForbidden && header.Get("Failed") == ""
}

func TestKeepReplacesTheRuleByStatus(t *testing.T) {
	for refusal, protect := range map[string]func(s *site){
		"429 replayed": func(s *site) { s.protect = deduphttp.Idempotency(s.g, user, deduphttp.Keep(unlessFlagged), s.logger) },
		"409 duplicate": func(s *site) {
			s.protect = deduphttp.Lock(s.g, user, "pay", deduphttp.KeepLock(unlessFlagged), s.logger)
		},
	} {
		onSite(t, func(s *site) {
			protect(s)
			s.work = status(http.StatusForbidden)
			s.want(keyed("k"), "403 $")
			s.work = func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Failed", "yes") }
			s.want(keyed("k"), "200 $")

			s.work = status(http.StatusTooManyRequests)
			s.want(keyed("k"), "429 $")
			s.want(keyed("k"), refusal)
		})
	}
}

func TestKeepIsNotAskedAboutAnInterruption(t *testing.T) {
	always := func(int, http.Header) bool { return true }
	for retry, protect := range map[string]func(s *site){
		notKept:    func(s *site) { s.protect = deduphttp.Idempotency(s.g, user, deduphttp.Keep(always), s.logger) },
		"200 done": func(s *site) { s.protect = deduphttp.Lock(s.g, user, "pay", deduphttp.KeepLock(always), s.logger) },
	} {
		onSite(t, func(s *site) {
			protect(s)
			s.work = takes(time.Minute)
			s.interrupt(keyed("k"), "503 interrupted")
			s.want(keyed("k"), retry)
		})
	}
}

func TestKeepTakesA5xxUnlessThereAreSteps(t *testing.T) {
	for want, opts := range map[string][]deduphttp.IdempotencyOption{"500 replayed": nil, "500 $": {deduphttp.Resumable()}} {
		onSite(t, func(s *site) {
			s.protect, s.work = deduphttp.Idempotency(s.g, user, append(opts, deduphttp.Keep(unlessFlagged))...), status(http.StatusInternalServerError)
			s.send(keyed("k"))
			s.want(keyed("k"), want)
		})
	}
}

func discarding(w http.ResponseWriter, r *http.Request) {
	fmt.Fprint(w, `{"code":50001}`)
	deduphttp.Discard(r)
}

func TestDiscardFreesTheKeyInEveryModeOfAStack(t *testing.T) {
	onSite(t, func(s *site) {
		s.protect = func(next http.Handler) http.Handler {
			hook := deduphttp.Webhook(s.g, "bank", func(*http.Request) string { return "e" })
			return deduphttp.Idempotency(s.g, user, deduphttp.KeepServerErrors())(deduphttp.Lock(s.g, user, "pay")(http.StripPrefix("/", hook(next))))
		}
		s.work = discarding
		s.want(keyed("k"), `200 {"code":50001}$`)
		s.work = nil
		s.want(keyed("k"), "200 run 2")
		s.want(keyed("k"), "200 replayed run 2")
	})
	discarding(httptest.NewRecorder(), keyed("unprotected"))
}

func TestDiscardBringsTheNextToken(t *testing.T) {
	onSite(t, func(s *site) {
		purchase := modes["form"](s)
		s.work = func(_ http.ResponseWriter, r *http.Request) { deduphttp.Discard(r) }
		next := s.want(purchase(), "200 $").Header.Get(deduphttp.TokenHeader)
		s.work = nil
		s.want(post("/pay", "", deduphttp.TokenHeader, next), "200 run 2")
	})
}

func TestDiscardOfAnItemLeavesItsBatchAlone(t *testing.T) {
	onSite(t, func(s *site) {
		s.protect = deduphttp.Idempotency(s.g, user)
		s.work = func(w http.ResponseWriter, r *http.Request) {
			cloned := r.Clone(r.Context())
			cloned.URL.Path, cloned.Body = "/item", io.NopCloser(strings.NewReader("item=tea"))
			onSamePath, _ := http.NewRequestWithContext(r.Context(), r.Method, r.URL.Path, http.NoBody)
			copied, withItsHeader := r.WithContext(r.Context()), keyed("item").WithContext(r.Context())
			copied.URL, withItsHeader.Header = &url.URL{Path: "/other"}, r.Header
			for _, item := range []*http.Request{keyed("item").WithContext(r.Context()), cloned, onSamePath, copied, withItsHeader} {
				s.protect(http.HandlerFunc(discarding)).ServeHTTP(w, item)
				discarding(w, item)
			}
		}
		for _, want := range []string{"200 {", "200 replayed"} {
			s.want(post("/batch/item", "", "Idempotency-Key", "k"), want)
		}
	})
}

func strip(r *http.Request) (stripped *http.Request) {
	http.StripPrefix("/", http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { stripped = r })).ServeHTTP(nil, r)
	return stripped
}

func TestDiscardFindsItsRequestBehindOtherMiddleware(t *testing.T) {
	for name, change := range map[string]func(*http.Request) *http.Request{
		"a clone":                 func(r *http.Request) *http.Request { return r.Clone(r.Context()) },
		"a rewrite":               func(r *http.Request) *http.Request { r.URL.Path, r.RequestURI = "/v2/", "/v2/"; return r },
		"StripPrefix":             strip,
		"StripPrefix and a clone": func(r *http.Request) *http.Request { return strip(r).Clone(r.Context()) },
		"a clone and StripPrefix": func(r *http.Request) *http.Request { return strip(r.Clone(r.Context())) },
		"StripPrefix and a limit": func(r *http.Request) *http.Request {
			r = strip(r)
			r.Body = http.MaxBytesReader(nil, r.Body, 100)
			return r
		},
	} {
		t.Run(name, func(t *testing.T) {
			onSite(t, func(s *site) {
				s.protect = deduphttp.Idempotency(s.g, user)
				s.work = func(w http.ResponseWriter, r *http.Request) { discarding(w, change(r)) }
				s.want(keyed("k"), "200 {")
				s.want(keyed("k"), "200 {")
			})
		})
	}
}

func TestCompareFields(t *testing.T) {
	onSite(t, func(s *site) {
		s.protect = deduphttp.Idempotency(s.g, user, deduphttp.CompareFields("coupon", "amount"))
		send := func(key, body, want string) {
			s.Helper()
			s.want(post("/pay", body, "Idempotency-Key", key, "Content-Type", typeJSON), want)
		}
		send("k", `{"amount":5,"coupon":"","sent":1}`, "200 run 1")
		s.protect = deduphttp.Idempotency(s.g, user, deduphttp.CompareFields("amount"), deduphttp.CompareFields("coupon"))
		send("k", `{"sent":2, "coupon":"", "amount":5.0}`, "200 replayed run 1")
		send("k", `{"amount":6,"coupon":""}`, "422 mismatch")
		// A handler may well find the amount in these, so they must not pass for the same.
		for _, hidden := range []string{`{"Amount":6,"coupon":""}`, `[{"amount":6,"coupon":""}]`, `{"amount":6,"coupon":"",}`} {
			send("k", hidden, `400 missing-field: The field "amount" is missing`)
		}

		s.protect = deduphttp.Idempotency(s.g, user, deduphttp.CompareFields())
		send("any", `{"amount":5}`, "200 run 2")
		send("any", `{"amount":`, "200 replayed run 2")
	})
}

func TestCompareHeaders(t *testing.T) {
	headers := deduphttp.CompareHeaders("x-account", "HOST")
	for name, mode := range map[string]struct {
		setUp           func(s *site, opts ...deduphttp.Option) func() *http.Request
		same, different string
	}{
		"lock":        {modes["lock"], "409 duplicate", "200 run"},
		"idempotency": {modes["idempotency"], "200 replayed", "422 mismatch"},
	} {
		t.Run(name, func(t *testing.T) {
			onSite(t, func(s *site) {
				mode.setUp(s, headers)
				s.want(keyed("k", "X-Account", "a, b"), "200 run 1")
				split, elsewhere := keyed("k", "X-Account", "a", "Other", "c"), keyed("k", "X-Account", "a, b")
				split.Header.Add("X-Account", "b")
				split.Host = strings.ToUpper(split.Host)
				s.want(split, mode.same)
				elsewhere.Host = "other.example"
				for _, r := range []*http.Request{keyed("k"), keyed("k", "X-Account", "b, a"), elsewhere, post("/pay", "item=pie", "Idempotency-Key", "k", "X-Account", "a, b")} {
					s.want(r, mode.different)
				}
			})
		})
	}
}

// These digests are format version 1. Never change them to make a test pass.
func TestGoldenComparisons(t *testing.T) {
	onSite(t, func(s *site) {
		digest := hash("h\x20" + hash("\x04item\x05s\x03tea") + "\x01\x09X-Account\x01\x01a")
		_, err := dedup.Do(s.Context(), s.g, dedup.Key("http", "ann", "POST", "/pay", "k"),
			func(context.Context) ([]byte, error) { return []byte(goldenResponse), nil }, dedup.Fingerprint([]byte(digest)))
		must(s, err)
		s.protect = deduphttp.Idempotency(s.g, user, deduphttp.CompareFields("item"), deduphttp.CompareHeaders("x-account"))
		s.want(keyed("k", "X-Account", "a"), "201 replayed paid")
	})
}

func TestARefusalIsLoggedWithItsRouteAndStoredKey(t *testing.T) {
	for name, kind := range map[string]string{"lock": "duplicate key=dedup:l:", "idempotency": "in-flight key=dedup:d:"} {
		onSite(t, func(s *site) {
			var key string
			s.logger = deduphttp.Logger(slog.New(slog.NewTextHandler(&s.log, &slog.HandlerOptions{Level: slog.LevelDebug})))
			purchase := modes[name](s, deduphttp.OnRefusal(func(w http.ResponseWriter, r *http.Request, p *deduphttp.Problem) {
				key = p.StoredKey
				p.ServeHTTP(w, r)
			}))
			s.work = takes(time.Second)
			wait := s.inBackground(purchase(), "200 done")
			routed := purchase()
			routed.Pattern = "POST /{item}"
			if body := describe(s.send(routed)); strings.Contains(body, key) {
				s.Errorf("the client got %s", body)
			}
			if value, err := s.store.Get(s.Context(), key); value == nil {
				s.Errorf("the store has no %q: %v", key, err)
			}
			wait()
			if log := s.log.String(); !strings.Contains(log, "DEBUG") || !strings.Contains(log, `method=POST route="POST /{item}" type=urn:dedup:`+kind) || !strings.Contains(log, key) {
				s.Errorf("the log has %s", log)
			}
		})
	}
}
