// CHECK: util.global private @w0 = #flow.parameter.named<"model"::"w0"> : tensor<4xi8>
// CHECK-LABEL: @bools_are_bytes
// CHECK: util.global.load @w0
// CHECK: torch.aten.ne.Scalar
!t = !torch.vtensor<[4],i1>
func.func @bools_are_bytes() -> !t {
  %w = torch.operator "anychip.weight"() {key = "keep"} : () -> !t
  return %w : !t
}

// -----
// CHECK-NOT: util.global
// CHECK-LABEL: @no_weights
!t = !torch.vtensor<[4],f32>
func.func @no_weights(%x: !t) -> !t {
  return %x : !t
}
