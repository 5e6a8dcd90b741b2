package deduphttp_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"github.com/dedup/dedup"
	_ "github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/middleware/deduphttp"
)

func openGuard() *dedup.Guard {
	guard, err := dedup.Open(context.Background(), "memory://")
	if err != nil {
		log.Panic(err)
	}
	return guard
}

// signedIn stands for your own way to find the authenticated user.
func signedIn(*http.Request) string { return "ann" }

var placeOrder = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "order placed") })

func submit(h http.Handler, body string, header http.Header) *httptest.ResponseRecorder {
	w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/orders", strings.NewReader(body))
	r.Header = header
	h.ServeHTTP(w, r)
	return w
}

func ExampleLock() {
	guard := openGuard()
	defer guard.Close()

	h := deduphttp.Lock(guard, signedIn, "order",
		deduphttp.Fields("sku"), deduphttp.Window(time.Minute), deduphttp.Message("请勿重复提交"))(placeOrder)

	fmt.Print(submit(h, `{"sku": "tea", "clicked": 1}`, nil).Body)
	fmt.Print(submit(h, `{"clicked": 2, "sku": "tea"}`, nil).Body)
	// Output:
	// order placed
	// {"type":"urn:dedup:duplicate","title":"Duplicate request","status":409,"detail":"请勿重复提交"}
}

func ExampleForm() {
	guard := openGuard()
	defer guard.Close()

	checkout := deduphttp.NewForm(guard, signedIn, "checkout")
	h := checkout.Protect(placeOrder)

	token := submit(http.HandlerFunc(checkout.IssueToken), "", nil).Header().Get(deduphttp.TokenHeader)
	for range 2 {
		fmt.Println(submit(h, "", http.Header{deduphttp.TokenHeader: {token}}).Code)
	}
	// Output:
	// 200
	// 409
}

func ExampleIdempotency() {
	guard := openGuard()
	defer guard.Close()

	h := deduphttp.Idempotency(guard, signedIn)(placeOrder)

	for range 2 {
		w := submit(h, `{"sku": "tea"}`, http.Header{"Idempotency-Key": {"8e03978e"}})
		fmt.Printf("replayed=%q %s", w.Header().Get("Idempotent-Replayed"), w.Body)
	}
	// Output:
	// replayed="" order placed
	// replayed="true" order placed
}
