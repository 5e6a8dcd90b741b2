package deduphttp_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/middleware/deduphttp"
)

func TestObserversHearOfEachRequestWithItsRoute(t *testing.T) {
	onSite(t, func(s *site) {
		var events []string
		g := storetest.New(s.T, s.store, dedup.WithObserver(func(_ context.Context, e dedup.Event) {
			events = append(events, strings.TrimSpace(fmt.Sprint(e.Route, ": ", e.Op, " ", e.Outcome, " ", e.Reason)))
		}))
		issue := http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { _, _ = g.Issue(r.Context(), "receipt") })
		form := deduphttp.NewForm(g, user, "order", s.logger)
		mux := http.NewServeMux()
		mux.Handle("/pay/{id}", deduphttp.Idempotency(g, user, deduphttp.MaxBody(10), s.logger)(issue))
		mux.Handle("/tip/{id}", deduphttp.Idempotency(g, user, deduphttp.OptionalKey())(status(200)))
		mux.Handle("/sms/{id}", deduphttp.Lock(g, user, "sms")(status(200)))
		mux.Handle("/order", form.Protect(status(200)))
		mux.HandleFunc("/token", form.IssueToken)

		for _, tc := range []struct {
			r    *http.Request
			want []string
		}{
			{post("/pay/7", "tea", "Idempotency-Key", "k"), []string{"/pay/{id}: request ok", "/pay/{id}: issue ok", "/pay/{id}: do ok"}},
			{post("/pay/7", "tea", "Idempotency-Key", "k"), []string{"/pay/{id}: do replayed", "/pay/{id}: request replayed"}},
			{post("/pay/7", "jam", "Idempotency-Key", "k"), []string{"/pay/{id}: do mismatch", "/pay/{id}: request refused mismatch"}},
			{post("/pay/7", "tea"), []string{"/pay/{id}: request refused missing-key"}},
			{post("/pay/7", "tea", "User", ""), []string{"/pay/{id}: request refused unknown-caller"}},
			{post("/pay/7", "a whole pot of tea"), []string{"/pay/{id}: request refused body-too-large"}},
			{post("/tip/7", "tea"), []string{"/tip/{id}: request keyless"}},
			{httptest.NewRequest(http.MethodGet, "/tip/7", nil), nil},
			{post("/sms/7", "hi"), []string{"/sms/{id}: acquire ok", "/sms/{id}: request ok"}},
			{post("/sms/7", "hi"), []string{"/sms/{id}: acquire duplicate", "/sms/{id}: request refused duplicate"}},
			{post("/order", "tea"), []string{"/order: request refused missing-token"}},
			{post("/token", ""), []string{"/token: issue ok"}},
		} {
			events = nil
			mux.ServeHTTP(httptest.NewRecorder(), tc.r)
			if !slices.Equal(events, tc.want) {
				s.Errorf("the events are %q, want %q", events, tc.want)
			}
		}

		// Before the router there is no pattern, and the path must not take its place.
		events = nil
		deduphttp.Idempotency(g, user)(mux).ServeHTTP(httptest.NewRecorder(), post("/reset/secret", ""))
		if want := []string{": request refused missing-key"}; !slices.Equal(events, want) {
			s.Errorf("the events are %q, want %q", events, want)
		}
	})
}
