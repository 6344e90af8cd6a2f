iou_thresholds: [0.5, 0.8]  # prices are compared on the boxes that match at the first
price_tolerance: 0.005

# What a box's numbers count: `pixels` of the file, `resized` pixels as Qwen2.5-VL saw them, or `thousandths` of the page.
prediction_scale: thousandths
reference_scale: thousandths
image_min_pixels: 1024  # for `resized`: those of the run
image_max_pixels: 589824

box_keys: [box, bbox, bbox_2d]

max_drop: 0.02  # how far any metric may fall below the baseline's
minimum:
  precision@0.5: 0.25
  recall@0.5: 0.25
