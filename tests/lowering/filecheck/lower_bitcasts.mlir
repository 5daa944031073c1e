// CHECK-LABEL: @same_width
// CHECK: arith.bitcast {{.*}} : tensor<f32> to tensor<i32>
func.func @same_width(%x: !torch.vtensor<[],f32>) -> !torch.vtensor<[],si32> {
  %int = torch.constant.int 3
  %y = torch.aten.view.dtype %x, %int : !torch.vtensor<[],f32>, !torch.int -> !torch.vtensor<[],si32>
  return %y : !torch.vtensor<[],si32>
}

// -----
// CHECK-LABEL: @another_width
// CHECK: torch.aten.view.dtype
func.func @another_width(%x: !torch.vtensor<[2],f32>) -> !torch.vtensor<[4],si16> {
  %short = torch.constant.int 2
  %y = torch.aten.view.dtype %x, %short : !torch.vtensor<[2],f32>, !torch.int -> !torch.vtensor<[4],si16>
  return %y : !torch.vtensor<[4],si16>
}
