module github.com/dedup/dedup/middleware/dedupecho

go 1.26.0

require (
	github.com/labstack/echo/v5 v5.4.7
	github.com/dedup/dedup v0.0.0-20270102153236-db96bd87607a
)

require github.com/felixge/httpsnoop v1.1.0 // indirect

// This holds only in the checkout. A user gets the commit that is required above, or a later one.
replace github.com/dedup/dedup => ../..
